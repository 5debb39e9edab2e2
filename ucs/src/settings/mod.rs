//! Every setting, in one typed table that also yields their documentation.
//!
//! ```
//! let mut settings = ucs::Settings::default();
//! settings.set("UCX_RNDV_THRESH", "64k")?;
//! assert_eq!(settings.rendezvous_threshold.intra, Some(ucs::settings::Size(65536)));
//! # Ok::<(), ucs::Error>(())
//! ```

mod files;
mod hardware;
mod ignored;
mod names;
mod number;
mod reports;
mod sources;
mod value;

use std::path::PathBuf;
use std::time::Duration;

pub use names::Names;
pub use number::{Count, Partition, Ports};
pub use reports::ProtocolInfo;
pub use value::{FOREVER, Size, Thresholds, Value};

use crate::log::{Destination, Level};
use crate::{Result, error};

/// What the manual says about one setting.
#[derive(Clone, Copy, Debug)]
pub struct Description {
    /// The environment variable.
    pub name: &'static str,
    /// Its value when it is not set.
    pub default: &'static str,
    /// The accepted forms.
    pub forms: &'static str,
    /// What it does. It starts with a space.
    pub help: &'static str,
    /// Empty if it has only the one name.
    read_as: &'static [&'static str],
}

impl Description {
    /// Every name under which it is read. Each overrides those after it.
    pub fn spellings(&self) -> impl DoubleEndedIterator<Item = &'static str> {
        self.read_as.iter().copied().chain(self.read_as.is_empty().then_some(self.name))
    }
}

/// UCX's names for a setting that each of its RDMA transports has. What it would use for a reliable
/// connection comes first.
macro_rules! per_transport {
    ($setting:literal) => {
        per_transport!($setting: "RC_VERBS" "RC_MLX5" "RC" "IB" "DC_MLX5" "DC" "UD_VERBS" "UD_MLX5" "UD")
    };
    ($setting:literal: $($transport:literal)+) => {
        [$(concat!("UCX_", $transport, "_", $setting)),+]
    };
}

macro_rules! settings {
    ($($(#[doc = $help:literal])+ $field:ident: $type:ty = $name:literal, $default:literal $(, read as $names:expr)?;)+) => {
        /// The value of every setting. Change one with [`Settings::set`].
        #[derive(Clone, Debug)]
        pub struct Settings {
            $($(#[doc = $help])+ pub $field: $type,)+
            typed: Vec<(String, String)>,
            /// Variables found in the environment that start with `UCX_` and mean nothing here.
            pub ignored: Vec<String>,
            /// The settings files that were read, each overriding those before it.
            pub files: Vec<PathBuf>,
        }

        /// Every setting, in the manual's order.
        pub const TABLE: &[Description] = &[$(Description {
            name: $name,
            default: $default,
            forms: <$type>::FORMS,
            help: concat!($($help),+),
            read_as: [$(&$names,)? &[] as &[&str]][0],
        }),+];

        impl Default for Settings {
            fn default() -> Self {
                $(let $field = <$type>::parse($default).expect("the default is valid");)+
                Self { $($field,)+ typed: Vec::new(), ignored: Vec::new(), files: Vec::new() }
            }
        }

        impl Settings {
            /// The same, with each field that a program has assigned brought within its limits.
            #[must_use]
            pub fn limited(mut self) -> Self {
                $(self.$field.limit();)+
                self
            }

            fn assign(&mut self, name: &str, text: &str) -> Option<()> {
                $(if name == $name {
                    self.$field = parse(name, text, $default)?;
                })+
                Some(())
            }
        }
    };
}

settings! {
    /// The transports that may be used. `ucr info` lists their names, and UCX's are understood too.
    transports: Names = "UCX_TLS", "all";
    /// The network interfaces on which other hosts may reach this one, and the RDMA ports, such as
    /// `mlx5_0:1`, of which the nearest are used. `mlx5_[0-3]:1` stands for four.
    /// A list of RDMA ports alone leaves every interface open, for setting connections up.
    net_devices: Names = "UCX_NET_DEVICES", "all";
    /// The ports on which workers listen for other hosts, for TCP and for setting RDMA up. Each worker
    /// on a host takes one, and an Open MPI rank that has windows has at least two workers. A
    /// listener's port is the application's own choice.
    port_range: Option<Ports> = "UCX_TCP_PORT_RANGE", "0";
    /// Messages of at least this size wait for the receiver before their data moves. With `auto`
    /// the size follows from the transport's cost.
    rendezvous_threshold: Thresholds = "UCX_RNDV_THRESH", "auto";
    /// The protocols that may be chosen, to compare them or to avoid one: inline, eager, rendezvous,
    /// pipelined, staged. The last two remain for a message that has no other way.
    protocols: Names = "UCR_PROTOCOLS", "all";
    /// Whether a thread of UCR's progresses a worker whose owner is away. Without it, first sends and
    /// one-sided operations wait until the peer calls into the library, and `ucr inspect` gets no answer.
    service_thread: bool = "UCR_SERVICE_THREAD", "y";
    /// How much is logged. At `info` each path and each fallback is.
    log_level: Level = "UCX_LOG_LEVEL", "warn";
    /// Where the log goes in place of stderr. In a file's name `%p` is the process id, `%h` the host,
    /// `%c` the first processor allowed, `%t` the time, `%u` the user, `%i` the user's id and `%e` the
    /// program. The file is made for its first line and is appended to, so ranks may share one.
    log_file: Destination = "UCX_LOG_FILE", "";
    /// Whether the protocol for each size is logged, at any level, when a connection first uses a
    /// set of transports. With `auto` it is at `debug`. A pattern with `cuda` or `gpu` in it
    /// shows only GPU memory, and one with `host` only host memory.
    protocol_info: ProtocolInfo = "UCX_PROTO_INFO", "auto";
    /// A directory in which each process keeps a snapshot of itself, which its service thread renews every
    /// few seconds. `ucr run --report` sets it.
    report_directory: Option<PathBuf> = "UCR_REPORT_DIR", "";
    /// Memory that one worker may grant to its peers for messages that arrive before their
    /// receive, on top of 64 KiB for each connection. A size is a firm limit. With `auto` it is
    /// 64 MiB, and grows while the worker waits for something else and its senders are stuck, up to
    /// half of the memory that is available to the process.
    unexpected_memory: Option<Size> = "UCR_UNEXPECTED_MEMORY", "auto";
    /// How long a peer whose host has taken the call may leave it unanswered, as it does while it is
    /// stopped. A host that does not answer at all is given up after `UCR_NETWORK_TIMEOUT`.
    connect_timeout: Duration = "UCR_CONNECT_TIMEOUT", "10m";
    /// How long closing may wait for a peer to take the data that was sent to it.
    close_timeout: Duration = "UCR_CLOSE_TIMEOUT", "10s";
    /// How long a network may stay silent before its peers count as lost.
    network_timeout: Duration = "UCR_NETWORK_TIMEOUT", "30s";
    /// A directory for the sockets through which workers on one host find each other. Set it for
    /// containers that share a directory but no network namespace.
    socket_directory: Option<PathBuf> = "UCR_SOCKET_DIR", "";
    /// How long a group waits for a rank to come to a collective call, and by default how long a
    /// communicator's waits last. Rank 0 is given twice as long.
    group_timeout: Duration = "UCR_GROUP_TIMEOUT", "60s";
    /// Whether groups may make windows and communicators.
    windows: bool = "UCR_WINDOWS", "y";
    /// Whether this rank and its peers map each other's windows where they can. Otherwise every
    /// channel to it goes through the transports.
    window_mapping: bool = "UCR_WINDOW_MAPPING", "y";
    /// Whether groups may use CUDA's virtual memory calls, which GPU windows and device
    /// communicators need.
    cuda_vmm: bool = "UCR_CUDA_VMM", "y";
    /// The most RDMA ports that one transfer, or the messages to one peer, use. Long transfers are striped over them, and each stands in
    /// for the others.
    ib_rails: Count<1, 8> = "UCX_MAX_RNDV_RAILS", "2",
        read as ["UCX_MAX_RNDV_RAILS", "UCX_MAX_RNDV_LANES"];
    /// Which of an RDMA port's addresses is used. With `auto` on RoCE it is a v2 address, routable
    /// and IPv4 if there is one.
    ib_gid_index: Option<u8> = "UCX_IB_GID_INDEX", "auto";
    /// The InfiniBand partition. With `auto` it is the first of which the port is a full member.
    ib_partition: Option<Partition> = "UCX_IB_PKEY", "auto", read as per_transport!("PKEY");
    /// The InfiniBand service level. With `auto` it is 0.
    ib_service_level: Option<Count<0, 15>> = "UCX_IB_SL", "auto", read as per_transport!("SL");
    /// The traffic class of RoCE and routed InfiniBand packets. With `auto` it is 0 on InfiniBand, and on RoCE
    /// the port's own setting or else 106, which lossless fabrics are usually set up for.
    ib_traffic_class: Option<u8> = "UCX_IB_TRAFFIC_CLASS", "auto",
        read as per_transport!("TRAFFIC_CLASS");
    /// How long an adapter waits for an acknowledgement. After seven tries the path counts as failed.
    ib_timeout: Duration = "UCX_RC_TIMEOUT", "1s",
        read as per_transport!("TIMEOUT": "RC_VERBS" "RC_MLX5" "RC" "DC_MLX5" "DC");
    /// The longest packet, its 24-byte head included, that is copied into its work request. Beyond
    /// 256 bytes or the adapter's limit it has no effect.
    ib_inline: Size = "UCR_IB_INLINE", "220";
    /// Whether connections share their receive buffers. Otherwise each has 32 on every port.
    ib_shared_receives: bool = "UCR_IB_SHARED_RECEIVES", "y";
    /// The most shared receive buffers of 16 KiB that each RDMA port has. It starts with 512, and has 64 for
    /// each connection.
    ib_receive_buffers: Count<32, 16384> = "UCR_IB_RECEIVE_BUFFERS", "4095";
    /// A peer that is sent this much within a second gets connected queue pairs for its messages, each of which counts as
    /// at least 1 KiB. Until then they go as datagrams. With 0 every peer gets them at once.
    ib_busy: Size = "UCR_IB_BUSY", "64k";
    /// How long a peer's connected queue pairs may be idle before they are given back.
    ib_idle: Duration = "UCR_IB_IDLE", "10s";
    /// The most connected queue pairs of one worker, on all its RDMA ports. Further peers' messages and transfers go as
    /// datagrams.
    ib_most_connected: Count<0, 262144> = "UCR_IB_MAX_CONNECTED", "1024";
    /// How many queue pairs on each RDMA port carry the transfers to one peer.
    ib_queue_pairs: Count<1, 16> = "UCR_IB_QUEUE_PAIRS", "1";
    /// Whether each transfer is split over those queue pairs. Otherwise they take transfers in turn.
    ib_split: bool = "UCR_IB_SPLIT", "n";
    /// Whether a rendezvous is an RDMA write by the sender. Otherwise it is a read by the receiver.
    ib_rendezvous_writes: bool = "UCR_IB_RENDEZVOUS_WRITES", "n";
    /// Above this size, the data of such a write and its completion notice are separate work
    /// requests, so that the fabric may route the data adaptively.
    ib_adaptive_threshold: Size = "UCR_IB_ADAPTIVE_THRESHOLD", "8192";
    /// The most memory that stays registered with RDMA adapters between transfers.
    ib_cache: Size = "UCR_IB_CACHE", "4G";
    /// How long a buffer that was sent stays open to RDMA reads, in case it is sent again.
    ib_linger: Duration = "UCR_IB_LINGER", "100ms";
    /// Whether this process's memory takes hardware atomics even if they are atomic only within one
    /// adapter. Every atomic on a word must then be a 64-bit add or compare-and-swap over RDMA.
    ib_adapter_atomics: bool = "UCR_IB_ADAPTER_ATOMICS", "n";
    /// Whether an adapter may write the bytes of one long transfer or put in any order, which some hosts need for
    /// their full speed. Only `no` turns that off.
    ib_relaxed_ordering: Option<bool> = "UCX_IB_PCI_RELAXED_ORDERING", "try";
    /// Whether RDMA adapters are given GPU memory to read and write. With `try` they are if they take
    /// dma-bufs or a peer-memory module is loaded. Memory that they refuse is staged through the host.
    ib_gpu_direct: Option<bool> = "UCX_IB_GPU_DIRECT_RDMA", "try";
}

impl Settings {
    /// Changes the setting `name`. An empty `text` restores its default.
    pub fn set(&mut self, name: &str, text: &str) -> Result<()> {
        let (setting, spelling) = find(name).ok_or_else(|| unknown(name))?;
        let Description { name, default, forms, .. } = *setting;
        let text = Some(unquoted(text)).filter(|text| !text.is_empty()).unwrap_or(default);
        self.assign(name, text).ok_or_else(|| invalid(spelling, text, forms))?;
        self.typed.push((name.to_owned(), text.to_owned()));
        Ok(())
    }

    /// As [`Settings::set`], but a `UCX_` name that means nothing here is only noted, unless UCX
    /// would refuse its value.
    pub fn set_or_ignore(&mut self, name: &str, text: &str) -> Result<()> {
        if find(name).is_some() || !name.starts_with("UCX_") {
            return self.set(name, text);
        }
        if let Some(forms) = ignored::expected(name, unquoted(text)) {
            return Err(invalid(name, text, &forms));
        }
        self.ignore(name, text);
        Ok(())
    }

    fn ignore(&mut self, name: &str, text: &str) {
        if self.typed(name).is_none() {
            self.ignored.push(name.to_owned());
        }
        self.typed.push((name.to_owned(), text.to_owned()));
    }

    /// The value that was last given for a setting's own name, or for an ignored one.
    pub fn typed(&self, name: &str) -> Option<&str> {
        self.typed.iter().rfind(|(typed, _)| typed == name).map(|(_, text)| text.as_str())
    }

    /// Each setting with its value as it was typed.
    pub fn entries(&self) -> impl Iterator<Item = (&'static Description, &str)> {
        TABLE.iter().map(|setting| (setting, self.typed(setting.name).unwrap_or(setting.default)))
    }
}

/// The setting that is read under `name`, and the usual letter case of that name.
fn find(name: &str) -> Option<(&'static Description, &'static str)> {
    TABLE.iter().find_map(|setting| {
        Some((setting, setting.spellings().find(|it| it.eq_ignore_ascii_case(name))?))
    })
}

/// Under one of UCX's names, whatever UCX takes is taken too, and `auto` always is.
fn parse<T: Value>(name: &str, text: &str, default: &str) -> Option<T> {
    T::parse(text).or_else(|| match name.starts_with("UCX_") {
        true if text.eq_ignore_ascii_case("auto") => T::parse(default),
        true => T::parse_as_ucx(text),
        false => None,
    })
}

fn unquoted(text: &str) -> &str {
    text.trim().trim_matches(['"', '\''])
}

fn invalid(name: &str, text: &str, forms: &str) -> crate::Error {
    error!(InvalidInput, "{name}={text:?} is not valid; expected {forms}")
}

fn unknown(name: &str) -> crate::Error {
    let distance = |setting: &&Description| strsim::damerau_levenshtein(setting.name, name);
    let nearest = TABLE.iter().min_by_key(distance).map_or("", |setting| setting.name);
    error!(InvalidInput, "{name} is not a setting; did you mean {nearest}?")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &[(&str, &str)]) -> Result<Settings> {
        let owned = variables.iter().map(|(name, text)| (name.to_string(), text.to_string()));
        sources::from_sources(Vec::new(), owned, Some("MPI"))
    }

    #[test]
    fn values_are_read_as_people_type_them() {
        for text in ["65536", "64k", "64K", "64KB", "64 KiB", " 64kb\r", "0.0625M", "\"64k\""] {
            let settings = read(&[("UCX_RNDV_THRESH", text)]).unwrap();
            assert_eq!(settings.rendezvous_threshold.intra, Some(Size(65536)), "{text:?}");
        }
        assert_eq!(read(&[("UCX_RNDV_THRESH", "AUTO")]).unwrap().rendezvous_threshold.inter, None);
        assert_eq!(read(&[("UCR_CLOSE_TIMEOUT", "1.5 M")]).unwrap().close_timeout.as_secs(), 90);
        let names = read(&[("UCX_TLS", "^ TCP, cma,")]).unwrap().transports;
        assert!(names.allows(&["shm"]) && !names.allows(&["tcp"]) && !names.allows(&["x", "cma"]));
        assert!(read(&[("UCX_TLS", "")]).unwrap().transports.allows(&["tcp"]));
    }

    #[test]
    fn ucx_s_keys_and_ranges_are_read() {
        for (text, intra, inter) in [
            ("intra:1k, INTER : 2k", Some(1024), Some(2048)),
            ("inter:auto,8", Some(8), None),
            ("intra:0", Some(0), None),
        ] {
            let expected = Thresholds { intra: intra.map(Size), inter: inter.map(Size) };
            assert_eq!(read(&[("UCX_RNDV_THRESH", text)]).unwrap().rendezvous_threshold, expected);
        }
        let names = read(&[("UCX_NET_DEVICES", "mlx5_[9-11]:1,lo")]).unwrap().net_devices;
        assert_eq!(names.listed, ["mlx5_9:1", "mlx5_10:1", "mlx5_11:1", "lo"]);
    }

    #[test]
    fn what_only_ucx_s_parser_takes_means_the_nearest_value() {
        let fields = |name, text| {
            let mut settings = read(&[(name, text)]).unwrap();
            settings.typed.clear();
            format!("{settings:?}")
        };
        for (name, text, nearest) in [
            ("UCX_RC_TIMEOUT", "auto", "1s"),
            ("UCX_RC_TIMEOUT", "2e3msec", "2s"),
            ("UCX_RC_TIMEOUT", "5000000ns", "5ms"),
            ("UCX_IB_TRAFFIC_CLASS", "0x68", "104"),
            ("UCX_IB_GID_INDEX", "-1", "auto"),
            ("UCX_IB_GID_INDEX", "3 # RoCE v2", "3"),
            ("UCX_IB_SL", "16", "15"),
            ("UCX_IB_PKEY", "0x8001,", "0x8001"),
            ("UCX_MAX_RNDV_RAILS", "16", "8"),
            ("UCX_MAX_RNDV_RAILS", "inf", "8"),
            ("UCX_MAX_RNDV_RAILS", "0", "1"),
            ("UCX_RNDV_THRESH", "-1", "inf"),
            ("UCX_RNDV_THRESH", "1k,64kbytes", "64k"),
            ("UCX_IB_GPU_DIRECT_RDMA", "maybe", "try"),
            ("UCX_TCP_PORT_RANGE", "70000-60000", "60000-65535"),
            ("UCX_TLS", "tcp,^shm", "tcp"),
            ("UCX_NET_DEVICES", "eth[0-99999]", "eth[0-255]"),
        ] {
            assert_eq!(fields(name, text), fields(name, nearest), "{name}={text}");
        }
    }

    #[test]
    fn the_spelling_that_is_nearest_to_a_reliable_connection_wins() {
        let mut variables = vec![];
        let names = ["UCX_UD_SL", "UCX_IB_SL", "UCX_RC_SL", "UCX_RC_MLX5_SL", "MPI_UCX_IB_SL"];
        for (name, level) in names.into_iter().zip(["1", "2", "3", "4", "5"]) {
            variables.insert(0, (name, level));
            let settings = read(&variables).unwrap();
            assert_eq!(settings.ib_service_level.unwrap().0.to_string(), level, "{name}");
            assert!(settings.ignored.is_empty());
        }
    }

    #[test]
    fn a_bad_value_names_the_variable_and_the_forms() {
        for text in ["lots", "64q", "1e9", "."] {
            let message = read(&[("UCX_RNDV_THRESH", text)]).unwrap_err().to_string();
            assert!(message.contains("UCX_RNDV_THRESH") && message.contains("64k"), "{message}");
        }
        for (name, text) in [
            ("UCX_RNDV_THRESH", "extra:1k"),
            ("UCX_RC_MLX5_SL", "high"),
            ("UCX_TCP_PORT_RANGE", "5000-"),
            ("UCR_CLOSE_TIMEOUT", "-1"),
            ("UCR_IB_QUEUE_PAIRS", "17"),
        ] {
            assert!(read(&[(name, text)]).unwrap_err().to_string().contains(name), "{name}={text}");
        }
    }

    #[test]
    fn a_prefixed_variable_wins_and_foreign_names_are_listed() {
        let settings =
            read(&[("MPI_UCX_TLS", "tcp"), ("UCX_TLS", "shm"), ("UCX_ZCOPY_THRESH", "1")]);
        let settings = settings.unwrap();
        assert_eq!(settings.transports.to_string(), "tcp");
        assert_eq!(settings.ignored, ["UCX_ZCOPY_THRESH"]);
    }

    #[test]
    fn a_misspelt_name_gets_a_suggestion() {
        let error = Settings::default().set("UCR_TLS", "tcp").unwrap_err();
        assert!(error.to_string().ends_with("did you mean UCX_TLS?"));
    }
}
