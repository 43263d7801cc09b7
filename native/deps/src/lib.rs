//! Exposes llguidance's C API as a static library. llama.cpp is built as a side effect of its
//! `-sys` crate, and linked by CMake as shared libraries.

pub use llguidance::ffi::*;
