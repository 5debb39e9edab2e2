//! How much more memory this process could use, on its host and in its control groups.

use std::fs;
use std::path::Path;

/// One version of control groups: where it is mounted, its files for the limit and the use, and the fields of
/// `memory.stat` that count cached files, which the kernel drops when memory is short.
struct Version {
    mount: &'static str,
    limit: &'static str,
    usage: &'static str,
    cache: [&'static str; 2],
}

const FIRST: Version = Version {
    mount: "sys/fs/cgroup/memory",
    limit: "memory.limit_in_bytes",
    usage: "memory.usage_in_bytes",
    cache: ["total_active_file", "total_inactive_file"],
};

const SECOND: Version = Version {
    mount: "sys/fs/cgroup",
    limit: "memory.max",
    usage: "memory.current",
    cache: ["active_file", "inactive_file"],
};

/// The bytes that this process could take without swapping or being killed, or `None` if nothing tells.
pub fn available_memory() -> Option<usize> {
    available_under(Path::new("/"))
}

fn available_under(root: &Path) -> Option<usize> {
    let read = |path| fs::read_to_string(root.join(path)).unwrap_or_default();
    let on_host = field(&read("proc/meminfo"), "MemAvailable:").map(|kib| kib.saturating_mul(1024));
    let memberships = read("proc/self/cgroup");
    let groups = memberships.lines().filter_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let has_memory = controllers.split(',').any(|it| it == "memory");
        let version =
            if has_memory { &FIRST } else { controllers.is_empty().then_some(&SECOND)? };
        Some((version, Path::new(path.trim_start_matches('/'))))
    });
    // A group's ancestors limit it too. In a container its path may not exist, and the mount is then the group.
    let in_groups = groups.flat_map(|(version, path)| {
        path.ancestors().filter_map(|it| version.left_in(&root.join(version.mount).join(it)))
    });
    in_groups.chain(on_host).min()
}

impl Version {
    fn left_in(&self, group: &Path) -> Option<usize> {
        let read = |name| fs::read_to_string(group.join(name)).ok();
        let number = |name| read(name)?.trim().parse::<usize>().ok();
        let (limit, usage, counts) =
            (number(self.limit)?, number(self.usage)?, read("memory.stat"));
        let cached = self.cache.iter().filter_map(|name| field(counts.as_ref()?, name)).sum();
        Some(limit.saturating_sub(usage.saturating_sub(cached)))
    }
}

/// The number on the line that starts with the word `name`.
fn field(text: &str, name: &str) -> Option<usize> {
    let rest = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '))?;
    rest.split_whitespace().next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_of_the_host_and_the_groups_counts() {
        let root = std::env::temp_dir().join(format!("ucr-memory-{}", std::process::id()));
        let available_with = |files: &[(&str, &str)]| {
            for (path, text) in files {
                fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
                fs::write(root.join(path), text).unwrap();
            }
            available_under(&root)
        };
        assert_eq!(available_with(&[]), None);
        let host = [("proc/meminfo", "MemTotal:   90 kB\nMemAvailable:   10 kB\n")];
        assert_eq!(available_with(&host), Some(10240));
        let second = [
            ("proc/self/cgroup", "0::/job/step\n"),
            ("sys/fs/cgroup/job/step/memory.max", "max\n"),
            ("sys/fs/cgroup/job/step/memory.current", "100\n"),
            ("sys/fs/cgroup/job/memory.max", "9000\n"),
            ("sys/fs/cgroup/job/memory.current", "5000\n"),
            ("sys/fs/cgroup/job/memory.stat", "file 900\ninactive_file 300\nactive_file 20\n"),
        ];
        assert_eq!(available_with(&second), Some(4320));
        let first_in_a_container = [
            ("proc/self/cgroup", "5:cpu,cpuacct:/job\n4:memory:/docker/1234\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "8000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "1000\n"),
        ];
        assert_eq!(available_with(&first_in_a_container), Some(7000));
        fs::remove_dir_all(&root).unwrap();
        assert!(available_memory().is_some_and(|bytes| bytes > 0));
    }
}
