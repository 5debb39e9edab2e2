//! docs/settings.md, whose list is made from the settings table.

use std::{env, fs};

const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/settings.md");
const MARK: &str = "<!-- The rest is generated: UCR_TEST_UPDATE=1 cargo test -p ucr manual -->\n";

#[test]
fn the_manual_lists_every_setting_as_the_table_has_it() {
    let mut list = String::new();
    for setting in ucs::settings::TABLE {
        let default = match setting.default {
            "" => "not set".into(),
            default => format!("`{default}`"),
        };
        let (name, help, forms) = (setting.name, setting.help.trim(), setting.forms);
        list += &format!("\n## `{name}`\n\n{help}\n\nDefault: {default}. Takes {forms}.\n");
        let names: Vec<_> = setting.spellings().map(|name| format!("`{name}`")).collect();
        if names.len() > 1 {
            list += &format!("\nThe first of these that is set counts: {}.\n", names.join(", "));
        }
    }
    let manual = fs::read_to_string(PATH).unwrap();
    let (introduction, listed) = manual.split_once(MARK).unwrap();
    if env::var_os("UCR_TEST_UPDATE").is_some() {
        return fs::write(PATH, [introduction, MARK, &list].concat()).unwrap();
    }
    assert!(listed == list, "docs/settings.md is out of date. {MARK}");
}
