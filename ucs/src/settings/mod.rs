//! Every setting, in one typed table that also yields their documentation.
//!
//! ```
//! let mut settings = ucs::Settings::default();
//! settings.set("UCX_RNDV_THRESH", "64k")?;
//! assert_eq!(settings.rendezvous_threshold.intra, Some(ucs::settings::Size(65536)));
//! # Ok::<(), ucs::Error>(())
//! ```

mod number;
mod value;

use std::path::PathBuf;
use std::time::Duration;

pub use number::{Count, Partition};
pub use value::{Names, Size, Thresholds, Value};

use crate::log::Level;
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
}

macro_rules! settings {
    ($($(#[doc = $help:literal])+ $field:ident: $type:ty = $name:literal, $default:literal;)+) => {
        /// The value of every setting. Change one with [`Settings::set`].
        #[derive(Clone, Debug)]
        pub struct Settings {
            $($(#[doc = $help])+ pub $field: $type,)+
            typed: Vec<(&'static str, String)>,
            /// Variables found in the environment that start with `UCX_` and mean nothing here.
            pub ignored: Vec<String>,
        }

        /// Every setting, in the manual's order.
        pub const TABLE: &[Description] = &[$(Description {
            name: $name,
            default: $default,
            forms: <$type>::FORMS,
            help: concat!($($help),+),
        }),+];

        impl Default for Settings {
            fn default() -> Self {
                $(let $field = <$type>::parse($default).expect("the default is valid");)+
                Self { $($field,)+ typed: Vec::new(), ignored: Vec::new() }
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
                    self.$field = <$type>::parse(text)?;
                })+
                Some(())
            }
        }
    };
}

settings! {
    /// The transports that may be used. `ucr info` lists their names.
    transports: Names = "UCX_TLS", "all";
    /// The network interfaces on which other hosts may reach this one, and the RDMA ports, such as
    /// `mlx5_0:1`, in the order in which they are paired with a peer's. `mlx5_[0-3]:1` stands for four.
    /// A list of RDMA ports alone leaves every interface open, for setting connections up.
    net_devices: Names = "UCX_NET_DEVICES", "all";
    /// Messages of at least this size wait for the receiver before their data moves. With `auto`
    /// the size follows from the transport's cost.
    rendezvous_threshold: Thresholds = "UCX_RNDV_THRESH", "auto";
    /// The protocols that may be chosen, to compare them or to avoid one: inline, eager, rendezvous,
    /// pipelined, staged. The last two remain for a message that has no other way.
    protocols: Names = "UCR_PROTOCOLS", "all";
    /// Whether a thread of UCR's progresses a worker whose owner is away. Without it, first sends and
    /// one-sided operations wait until the peer calls into the library.
    service_thread: bool = "UCR_SERVICE_THREAD", "y";
    /// How much is logged to stderr. At `info` each path and each fallback is.
    log_level: Level = "UCX_LOG_LEVEL", "warn";
    /// Memory that one worker may grant to its peers for messages that arrive before their
    /// receive, on top of 64 KiB for each connection.
    unexpected_memory: Size = "UCR_UNEXPECTED_MEMORY", "64M";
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
    /// The most GPU memory of other processes that is kept mapped between transfers.
    cuda_mapping_cache: Size = "UCR_CUDA_MAPPING_CACHE", "16G";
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
    /// The most RDMA ports that are used. Long transfers are striped over them, and each stands in
    /// for the others.
    ib_rails: Count<1, 8> = "UCX_MAX_RNDV_RAILS", "2";
    /// Which of an RDMA port's addresses is used. With `auto` on RoCE it is a v2 address, routable
    /// and IPv4 if there is one.
    ib_gid_index: Option<u8> = "UCX_IB_GID_INDEX", "auto";
    /// The InfiniBand partition. With `auto` it is the first of which the port is a full member.
    ib_partition: Option<Partition> = "UCX_IB_PKEY", "auto";
    /// The InfiniBand service level. With `auto` it is 0.
    ib_service_level: Option<Count<0, 15>> = "UCX_IB_SL", "auto";
    /// The traffic class of RoCE and routed InfiniBand packets. With `auto` it is 0.
    ib_traffic_class: Option<u8> = "UCX_IB_TRAFFIC_CLASS", "auto";
    /// How long an adapter waits for an acknowledgement. After seven tries the path counts as failed.
    ib_timeout: Duration = "UCX_RC_TIMEOUT", "250ms";
    /// The longest packet, its 24-byte head included, that is copied into its work request. Beyond
    /// 256 bytes or the adapter's limit it has no effect.
    ib_inline: Size = "UCR_IB_INLINE", "220";
    /// Whether connections share their receive buffers. Otherwise each has 32 on every port.
    ib_shared_receives: bool = "UCR_IB_SHARED_RECEIVES", "y";
    /// How many shared receive buffers of 16 KiB each RDMA port has.
    ib_receive_buffers: Count<32, 16384> = "UCR_IB_RECEIVE_BUFFERS", "512";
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
    /// Whether RDMA adapters are given GPU memory to read and write. With `try` they are if they take
    /// dma-bufs or a peer-memory module is loaded. Memory that they refuse is staged through the host.
    ib_gpu_direct: Option<bool> = "UCX_IB_GPU_DIRECT_RDMA", "try";
}

impl Settings {
    /// The defaults, changed by the process's environment.
    pub fn from_environment() -> Result<Self> {
        Self::from_variables(environment(), None)
    }

    /// As [`Settings::from_environment`], where with the prefix `MPI` a variable such as
    /// `MPI_UCX_TLS` overrides `UCX_TLS`.
    pub fn from_environment_with_prefix(prefix: &str) -> Result<Self> {
        Self::from_variables(environment(), Some(prefix))
    }

    fn from_variables(variables: Vec<(String, String)>, prefix: Option<&str>) -> Result<Self> {
        let mut settings = Self::default();
        let plain = variables.iter().map(|(name, text)| (name.as_str(), text));
        let prefixed = plain.clone().filter_map(|(name, text)| {
            Some((name.strip_prefix(prefix?)?.strip_prefix('_')?, text))
        });
        for (name, text) in plain.chain(prefixed) {
            if TABLE.iter().any(|setting| setting.name == name) {
                settings.set(name, text)?;
            } else if name.starts_with("UCX_") {
                settings.ignored.push(name.to_owned());
            } else if name.starts_with("UCR_") && !name.starts_with("UCR_TEST_") {
                crate::log!(Warn, "{}", unknown(name));
            }
        }
        Ok(settings)
    }

    /// Changes the setting `name`. An empty `text` restores its default.
    pub fn set(&mut self, name: &str, text: &str) -> Result<()> {
        let setting = TABLE.iter().find(|setting| setting.name.eq_ignore_ascii_case(name));
        let Description { name, default, forms, .. } = *setting.ok_or_else(|| unknown(name))?;
        let text = Some(text.trim().trim_matches(['"', '\''])).filter(|text| !text.is_empty());
        let text = text.unwrap_or(default);
        self.assign(name, text).ok_or_else(|| {
            error!(InvalidInput, "{name}={text:?} is not valid; expected {forms}")
        })?;
        self.typed.push((name, text.to_owned()));
        Ok(())
    }

    /// Each setting with its value as it was typed.
    pub fn entries(&self) -> impl Iterator<Item = (&'static Description, &str)> {
        TABLE.iter().map(|setting| {
            let typed = self.typed.iter().rfind(|(name, _)| *name == setting.name);
            (setting, typed.map_or(setting.default, |(_, text)| text))
        })
    }
}

fn environment() -> Vec<(String, String)> {
    let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
    std::env::vars_os().map(|(name, value)| (text(name), text(value))).collect()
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
        Settings::from_variables(owned.collect(), Some("MPI"))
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
        for (name, text) in [
            ("UCX_RNDV_THRESH", "extra:1k"),
            ("UCX_NET_DEVICES", "eth[3-1]"),
            ("UCX_NET_DEVICES", "eth[0-99999]"),
            ("UCX_IB_SL", "16"),
        ] {
            assert!(read(&[(name, text)]).is_err(), "{name}={text}");
        }
    }

    #[test]
    fn a_bad_value_names_the_variable_and_the_forms() {
        for text in ["lots", "-1", "64q", "1e9", "."] {
            let message = read(&[("UCX_RNDV_THRESH", text)]).unwrap_err().to_string();
            assert!(message.contains("UCX_RNDV_THRESH") && message.contains("64k"), "{message}");
        }
        assert!(read(&[("UCX_TLS", "tcp,^shm")]).is_err());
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
