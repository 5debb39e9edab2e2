//! `ucr inspect`, `ucr top` and `ucr report` on made-up files and on wrong input. The `mpi` stage has real jobs.

use std::fs;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use socket2::{Domain, SockAddr};
use ucp::Snapshot;
use ucs::os::{self, Socket};

use crate::{assert_says, complaint, output, ucr};

const HOSTILE: &str = "<img src=x>\"'\x1b[2J";

/// A folder with `job.html.parts`.
struct Folder(PathBuf);

impl Folder {
    fn new(name: &str) -> Self {
        let path =
            Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{name}-{}", std::process::id()));
        fs::create_dir_all(path.join("job.html.parts")).unwrap();
        Self(path)
    }

    fn add(&self, number: u32, text: impl ToString) -> PathBuf {
        let file = self.0.join(format!("job.html.parts/{number}-{number:016x}.json"));
        fs::write(&file, text.to_string()).unwrap();
        file
    }

    /// The page and its data.
    fn report(&self) -> (String, Value) {
        output(ucr("report job.html").current_dir(&self.0));
        let read = |name| fs::read_to_string(self.0.join(name)).unwrap();
        (read("job.html"), serde_json::from_str(&read("job.html.json")).unwrap())
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        fs::remove_dir_all(&self.0).unwrap();
    }
}

/// A rank that has ended, having sent two messages of 1 KiB to each of the next 50.
fn ended(rank: u32, ranks: u32, host: &str) -> Value {
    let name = |rank: u32| json!({"rank": rank, "host": format!("{host}{}", rank / 100), "process": rank + 1});
    let sent = |times: u32| json!({"messages": 2 * times, "bytes": 2048 * times});
    let peers = (1..=50).map(|it| json!({"to": name((rank + it) % ranks), "sent": sent(1)}));
    let mut it = json!(Snapshot::default());
    (it["version"], it["name"], it["ranks"]) = (Snapshot::VERSION.into(), name(rank), ranks.into());
    (it["program"], it["traffic"]["peers"]) = (host.into(), peers.collect());
    it["traffic"]["paths"] = json!([{"transport": host, "protocol": "eager", "sent": sent(50)}]);
    let cause = format!("process {rank} on {host} said no");
    it["traffic"]["fallbacks"] = json!([{"from": "cma", "to": "shm", "count": 1, "cause": cause}]);
    it
}

#[test]
fn a_report_of_a_thousand_ranks_is_one_small_page_and_says_who_is_missing() {
    let folder = Folder::new("thousand");
    (0..1000).for_each(|rank| _ = folder.add(rank, ended(rank, 1000, "node")));
    let (page, data) = folder.report();
    assert_eq!(data["sent"], json!({"messages": 100_000, "bytes": 102_400_000}));
    assert_eq!(
        (&data["is_complete"], &data["processes"][999]["to"][0]),
        (&json!(true), &json!([0, 2, 2048]))
    );
    assert_eq!(data["fallbacks"][0]["count"], 1000);
    assert_says(&page, "1000 ranks on 10 hosts");
    assert!(page.len() < 1 << 20 && !page.contains("incomplete") && !page.contains("://"));

    folder.add(7, "{\"version\": 1, \"na");
    assert_says(&folder.report().0, "Known only as a receiver: rank 7.");
}

#[test]
fn a_get_counts_in_the_direction_of_its_data() {
    let folder = Folder::new("gets");
    let volume = |messages: u32| json!({"messages": messages, "bytes": 8 * messages});
    let ranks = [0, 1].map(|rank| ended(rank, 2, "node"));
    for (rank, sent, fetched) in [(0, 5, 3), (1, 4, 0)] {
        let (mut it, to) = (ranks[rank].clone(), &ranks[1 - rank]["name"]);
        it["traffic"]["peers"] =
            json!([{"to": to, "sent": volume(sent), "fetched": volume(fetched)}]);
        it["traffic"]["paths"][0]["sent"] = volume(sent);
        folder.add(rank as u32, it);
    }
    let data = folder.report().1;
    let of = |rank: usize| json!([data["processes"][rank]["sent"], data["processes"][rank]["to"]]);
    assert_eq!(
        [of(0), of(1)],
        [json!([volume(2), [[1, 2, 16]]]), json!([volume(7), [[0, 7, 56]]])]
    );
    assert_eq!(data["sent"], volume(9));
}

#[test]
fn a_process_s_words_stay_text_in_the_page_and_in_the_terminal() {
    let folder = Folder::new("hostile");
    let file = folder.add(0, ended(0, 60, HOSTILE));
    let page = folder.report().0;
    assert!(page.contains("&lt;img src=x&gt;&quot;") && !page.contains("<img"));
    let text = output(ucr("inspect --from").arg(file));
    assert!(text.contains(r"\u{1b}[2J") && !text.contains('\x1b'), "{text}");
}

#[test]
fn what_cannot_be_asked_or_read_is_named_with_the_cause() {
    let folder = Folder::new("wrong");
    for (text, cause) in [
        ("", "it is empty"),
        ("Finding:", "it is not UCR's JSON"),
        (r#"{"version": 1}"#, "neither a snapshot nor"),
        (r#"{"version": 2}"#, "its format has version 2"),
    ] {
        assert_says(&complaint(ucr("inspect --from").arg(folder.add(0, text))), cause);
    }
    assert_says(&complaint(&mut ucr("inspect 4294967295")), "does not exist");
    assert_says(&complaint(ucr("report other.html").current_dir(&folder.0)), "other.html.parts");

    let mut bystander = crate::clean("cat").stdin(std::process::Stdio::piped()).spawn().unwrap();
    for command in ["inspect", "top"] {
        assert_says(&complaint(ucr(command).arg(bystander.id().to_string())), "has no UCR context");
    }
    bystander.wait().unwrap();
}

#[test]
fn a_full_socket_makes_a_process_silent_only_if_it_is_that_process_s() {
    for is_own in [true, false] {
        let (listener, mut cat) = (Socket::new(Domain::UNIX).unwrap(), crate::clean("cat"));
        if is_own {
            cat.stdout(listener.as_fd().try_clone_to_owned().unwrap());
        }
        let mut child = cat.stdin(std::process::Stdio::piped()).spawn().unwrap();
        let name = format!("\0{}-{}-{}-0", Snapshot::SOCKET, os::user(), child.id());
        let address = SockAddr::unix(name).unwrap();
        listener.bind(&address).and_then(|()| listener.listen(0)).unwrap();
        let _callers = Vec::from_iter((0..8).map(|_| Socket::dial(&address)));
        let answer = crate::json(ucr("inspect").arg(child.id().to_string()));
        child.wait().unwrap();
        let states = answer["processes"].as_array().unwrap().iter().map(|it| &it["state"]);
        assert_eq!(Vec::from_iter(states), Vec::from_iter(is_own.then_some("silent")));
    }
}
