//! Finds libcuev: in `CUEV_LIB_DIR`, or else through pkg-config, or else where the linker looks anyway.

use std::{env, process::Command};

fn folder_from_pkg_config() -> Option<String> {
    let output = Command::new("pkg-config").args(["--variable=libdir", "cuev"]).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

fn main() {
    println!("cargo:rerun-if-env-changed=CUEV_LIB_DIR");
    println!("cargo:rerun-if-env-changed=PKG_CONFIG_PATH");
    println!("cargo:rustc-link-lib=dylib=cuev");
    if let Some(folder) = env::var("CUEV_LIB_DIR").ok().or_else(folder_from_pkg_config) {
        println!("cargo:rustc-link-search=native={folder}");
        // Cargo gives this only to the crate's own tests and examples.
        println!("cargo:rustc-link-arg=-Wl,-rpath,{folder}");
    }
}
