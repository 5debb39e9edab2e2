//! How results reach the caller: error codes and output parameters.

use std::ffi::c_char;

pub type Outcome<T = ()> = Result<T, Error>;

macro_rules! errors {
    ($($variant:ident = $code:literal, $name:literal, $text:literal;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum Error { $($variant = $code),* }

        fn describe(code: u32) -> Outcome<[*const c_char; 2]> {
            let texts = match code {
                0 => ["CUDA_SUCCESS\0", "no error\0"],
                $($code => [concat!("CUDA_ERROR_", $name, "\0"), concat!($text, "\0")],)*
                _ => return Err(Error::InvalidValue),
            };
            Ok(texts.map(|text| text.as_ptr().cast()))
        }
    };
}

errors! {
    InvalidValue = 1, "INVALID_VALUE", "invalid argument";
    OutOfMemory = 2, "OUT_OF_MEMORY", "out of memory";
    NotInitialized = 3, "NOT_INITIALIZED", "initialization error";
    NoDevice = 100, "NO_DEVICE", "no CUDA-capable device is detected";
    InvalidDevice = 101, "INVALID_DEVICE", "invalid device ordinal";
    InvalidContext = 201, "INVALID_CONTEXT", "invalid device context";
    PeerAccessUnsupported = 217, "PEER_ACCESS_UNSUPPORTED", "peer access is not supported";
    OperatingSystem = 304, "OPERATING_SYSTEM", "OS call failed";
    InvalidHandle = 400, "INVALID_HANDLE", "invalid resource handle";
    IllegalState = 401, "ILLEGAL_STATE", "the operation cannot be performed in the present state";
    NotFound = 500, "NOT_FOUND", "named symbol not found";
    NotReady = 600, "NOT_READY", "device not ready";
    PeerAccessAlreadyEnabled = 704, "PEER_ACCESS_ALREADY_ENABLED", "peer access is already enabled";
    PeerAccessNotEnabled = 705, "PEER_ACCESS_NOT_ENABLED", "peer access has not been enabled";
    ContextIsDestroyed = 709, "CONTEXT_IS_DESTROYED", "context is destroyed";
    AlreadyRegistered = 712, "HOST_MEMORY_ALREADY_REGISTERED", "memory range is already mapped";
    NotRegistered = 713, "HOST_MEMORY_NOT_REGISTERED", "not a registered memory region";
    NotPermitted = 800, "NOT_PERMITTED", "operation not permitted";
    NotSupported = 801, "NOT_SUPPORTED", "operation not supported";
    CaptureUnsupported = 900, "STREAM_CAPTURE_UNSUPPORTED", "not permitted when stream is capturing";
    CaptureInvalidated = 901, "STREAM_CAPTURE_INVALIDATED", "an earlier error spoiled the capture";
    CaptureImplicit = 906, "STREAM_CAPTURE_IMPLICIT", "the legacy stream would join a capture";
}

impl From<std::io::Error> for Error {
    fn from(_: std::io::Error) -> Self {
        Self::OperatingSystem
    }
}

pub fn require(condition: bool, error: Error) -> Outcome {
    if condition { Ok(()) } else { Err(error) }
}

/// Ends a process that did something the real driver answers with a crash, or worse, with luck.
pub fn undefined(what: &str) -> ! {
    eprintln!("stand-in CUDA driver: {what}\n{}", std::backtrace::Backtrace::force_capture());
    std::process::abort()
}

/// An output parameter. Only a C caller makes one, so it is null or valid for writes.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    pub fn set(&self, value: T) -> Outcome {
        require(!self.0.is_null(), Error::InvalidValue)?;
        // SAFETY: not null, so valid by the type's invariant.
        unsafe { self.0.write_unaligned(value) };
        Ok(())
    }

    pub fn set_if_wanted(&self, value: T) -> Outcome {
        if self.0.is_null() { Ok(()) } else { self.set(value) }
    }
}

/// An input array. Only a C caller makes one, so it is null or as long as the call says.
#[repr(transparent)]
pub struct In<T>(*const T);

impl<T> In<T> {
    pub fn items(&self, count: usize) -> Outcome<&[T]> {
        require(!self.0.is_null(), Error::InvalidValue)?;
        // SAFETY: not null, so valid by the type's invariant.
        Ok(unsafe { std::slice::from_raw_parts(self.0, count) })
    }
}

export! {
    fn cuGetErrorName(code: u32, name: Out<*const c_char>) {
        name.set(describe(code)?[0])
    }
    fn cuGetErrorString(code: u32, text: Out<*const c_char>) {
        text.set(describe(code)?[1])
    }
}
