use std::io::{BufRead, BufReader};
use std::os::raw::{c_char, c_int, c_void};
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{mem, ptr};

/// For waits that should succeed.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// A daemon on a private socket, which `cuevctl run` keeps for as long as its input is open.
pub struct Daemon {
    job: Child,
    pub socket: String,
}

impl Daemon {
    pub fn start() -> Self {
        let mut job = Command::new("cuevctl")
            .args(["run", "--socket", "/tmp/unused", "sh", "-c", "echo \"$CUEV_SOCKET\"; exec cat"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .expect("cuevctl must be on the PATH");
        let socket = BufReader::new(job.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        Self { job, socket }
    }

    pub fn connect(&self) -> cuev::Client {
        cuev::Client::connect_to(&self.socket).unwrap()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.job.wait().unwrap(); // which first closes its input
    }
}

/// A function of the driver, as a CUDA crate would find it.
pub unsafe fn driver<Function: Copy>(name: &str) -> Function {
    extern "C" {
        fn dlopen(file: *const c_char, flags: c_int) -> *mut c_void;
        fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void;
    }
    type Find = extern "C" fn(*const u8, *mut *mut c_void, c_int, u64, *mut c_int) -> c_int;
    let library = dlopen("libcuda.so.1\0".as_ptr().cast(), 2);
    let find: Option<Find> = mem::transmute(dlsym(library, "cuGetProcAddress_v2\0".as_ptr().cast()));
    let mut address = ptr::null_mut();
    assert_eq!(find.unwrap()(format!("{name}\0").as_ptr(), &mut address, 12000, 1, ptr::null_mut()), 0);
    mem::transmute_copy(&address)
}

/// On GPU 0, whose context it makes current. It is never destroyed.
pub fn new_stream() -> *mut c_void {
    type Pointer = *mut c_void;
    let (mut context, mut stream) = (ptr::null_mut(), ptr::null_mut());
    unsafe {
        assert_eq!(driver::<extern "C" fn(u32) -> c_int>("cuInit")(0), 0);
        assert_eq!(
            driver::<extern "C" fn(&mut Pointer, c_int) -> c_int>("cuDevicePrimaryCtxRetain")(&mut context, 0),
            0
        );
        assert_eq!(driver::<extern "C" fn(Pointer) -> c_int>("cuCtxPushCurrent")(context), 0);
        assert_eq!(driver::<extern "C" fn(&mut Pointer, u32) -> c_int>("cuStreamCreate")(&mut stream, 1), 0);
    }
    stream
}
