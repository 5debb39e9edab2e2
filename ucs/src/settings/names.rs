//! Lists of names, and what UCX's names for transports mean in `UCX_TLS`.

use std::fmt;

use super::value::{Value, is_any};

/// UCX's names that stand for several of its transports.
const GROUPS: &[(&[&str], &[&str])] = &[
    (&["mm"], &["posix", "sysv"]),
    (&["sm", "shm"], &["posix", "sysv", "cma"]),
    (&["ib"], &["rc_verbs", "rc_mlx5", "dc_mlx5", "ud_verbs", "ud_mlx5"]),
    (&["rc"], &["rc_verbs", "rc_mlx5"]),
    (&["rc_v"], &["rc_verbs"]),
    (&["rc_x"], &["rc_mlx5"]),
    (&["dc", "dc_x"], &["dc_mlx5"]),
    (&["ud"], &["ud_verbs", "ud_mlx5"]),
    (&["ud_v"], &["ud_verbs"]),
    (&["ud_x"], &["ud_mlx5"]),
    (&["cuda"], &["cuda_copy", "cuda_ipc"]),
];

/// Transports that few hosts have, or only older releases and vendors' builds of UCX, with the
/// nearest common ones. Asking for one selects those, and leaving one out changes nothing.
const RARE: &[(&[&str], &[&str])] = &[
    (&["xpmem"], &["posix", "cma"]),
    (&["knem"], &["cma"]),
    (&["dc_verbs", "gga", "gga_mlx5", "rc_gda"], &["rc_verbs"]),
    // These networks have no reliable-connected queue pairs, but they carry IP.
    (&["efa", "srd", "glex", "ugni", "ugni_rdma", "ugni_smsg", "ugni_udt"], &["tcp"]),
    (&["gdr_copy"], &["cuda_copy"]),
    (&["rocm", "rocm_copy", "rocm_gdr", "rocm_ipc", "gaudi", "gaudi_gdr"], &[]),
    (&["ze", "ze_copy", "ze_gdr", "ze_ipc"], &[]),
    (&["cm", "rdmacm", "sockcm"], &[]),
];

/// Marks a transport that UCX is to use only for setting others up, which none here needs.
const AUXILIARY: &str = ":aux";

fn look_up(table: &[(&[&str], &'static [&'static str])], name: &str) -> &'static [&'static str] {
    table.iter().find(|(names, _)| is_any(name, names)).map_or(&[], |(_, meaning)| meaning)
}

/// A choice among named things: all, those listed, or all but those listed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Names {
    /// The names as typed.
    pub listed: Vec<String>,
    /// Whether they are the ones left out.
    pub excluded: bool,
}

impl Names {
    /// Whether the thing known by any of `aliases` is chosen.
    pub fn allows(&self, aliases: &[&str]) -> bool {
        self.listed.iter().any(|name| is_any(name, aliases)) != self.excluded
    }

    /// Whether the transport `name` is chosen, which stands in for UCX's `aliases`. It is wherever
    /// UCX would use any of them, unless it is left out by its own name.
    pub fn selects_transport(&self, name: &str, aliases: &[&str]) -> bool {
        let is_listed = |transport: &&str| {
            self.listed.iter().any(|listed| {
                listed.eq_ignore_ascii_case(transport)
                    || is_any(transport, look_up(GROUPS, listed))
                    || !self.excluded && is_any(transport, look_up(RARE, listed))
            })
        };
        let single = |it: &&str| look_up(GROUPS, it).is_empty();
        let mut transports = aliases.iter().copied().chain([name]).filter(single);
        match self.excluded {
            true => self.allows(&[name]) && !transports.all(|it| is_listed(&it)),
            false => self.allows(&[name]) || transports.any(|it| is_listed(&it)),
        }
    }

    /// The first name that is neither one of the transports `known` nor one of UCX's.
    pub fn unknown_transport(&self, known: &[&str]) -> Option<&str> {
        let is_known = |name: &str| {
            let name = name.to_lowercase();
            let name = name.strip_suffix(AUXILIARY).unwrap_or(&name);
            let in_row = |row: &(&[&str], &[&str])| is_any(name, row.0) || is_any(name, row.1);
            is_any(name, known) || GROUPS.iter().chain(RARE).any(in_row)
        };
        self.listed.iter().map(String::as_str).find(|name| !is_known(name))
    }
}

/// The first 256 names that a range such as `[0-3]` in `name` stands for, if it has one.
fn expand(name: &str) -> Option<Vec<String>> {
    let (before, rest) = name.split_once('[')?;
    let (range, after) = rest.split_once(']')?;
    let (first, last) = range.split_once('-')?;
    let range = first.parse::<u64>().ok()?..=last.parse().ok()?;
    let names: Vec<_> = range.take(256).map(|number| format!("{before}{number}{after}")).collect();
    (!names.is_empty()).then_some(names)
}

impl Value for Names {
    const FORMS: &'static str =
        "`all`, names separated by commas, or `^` and the names to leave out";

    fn parse(text: &str) -> Option<Self> {
        let excluded = text.starts_with('^');
        // A later `^` is redundant either way: what a list of choices does not name is left out.
        let names = text.split([',', ' ']).filter(|name| excluded || !name.starts_with('^'));
        // UCX writes a backslash before a name that is not to be read as an alias.
        let names = names.map(|name| name.trim_start_matches(['^', '\\']));
        let listed: Vec<_> = names
            .filter(|name| !name.is_empty())
            .flat_map(|name| expand(name).unwrap_or_else(|| vec![name.to_owned()]))
            .collect();
        // UCX reads `^all` as `all` too.
        Some(match listed.is_empty() || listed.iter().any(|name| is_any(name, &["all"])) {
            true => Self { listed: Vec::new(), excluded: true },
            false => Self { listed, excluded },
        })
    }
}

impl fmt::Display for Names {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.listed.is_empty(), self.excluded) {
            (true, true) => f.write_str("all"),
            (_, excluded) => {
                write!(f, "{}{}", if excluded { "^" } else { "" }, self.listed.join(","))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_transport_stays_while_ucx_would_keep_one_that_it_stands_in_for() {
        let selects = |list| {
            let aliases = ["ib", "rc", "rc_mlx5", "dc_mlx5", "ud_verbs", "ud_mlx5"];
            Names::parse(list).unwrap().selects_transport("rc_verbs", &aliases)
        };
        for list in ["^rc", "^ud,ud:aux", "^dc,rc_x", "dc_x", "UD", "rc,ud:aux", "gga", "^gga"] {
            assert!(selects(list), "{list}");
        }
        for list in ["^ib", "^rc_verbs", "^rc,dc,ud", "^ud,^dc,^rc", "tcp,ud:aux", "tcp,^ib"] {
            assert!(!selects(list), "{list}");
        }
    }
}
