//! Call the library that policy.py describes, from Rust.
//!
//!   rustc -O examples/policy.rs -L policy -o act && ./act

use std::ffi::{c_char, c_int, c_void, CStr};

const DRY_F32: i32 = 6;

#[repr(C)]
struct Tensor {
    data: *const c_void,
    dtype: i32,
    rank: i32,
    shape: *const i64,
}

#[link(name = "policy", kind = "static")]
extern "C" {
    fn policy_open(threads: c_int) -> *mut c_void;
    fn policy_forward(model: *mut c_void, inputs: *const Tensor, outputs: *mut Tensor) -> c_int;
    fn policy_error(model: *mut c_void) -> *const c_char;
    fn policy_close(model: *mut c_void);
}

struct Policy(*mut c_void);

impl Policy {
    /// The action borrows the policy, since the next call overwrites it.
    fn act(&mut self, observation: &[f32]) -> Result<&[f32], String> {
        let shape = [1, observation.len() as i64];
        let input = Tensor { data: observation.as_ptr().cast(), dtype: DRY_F32, rank: 2, shape: shape.as_ptr() };
        unsafe {
            let mut action: Tensor = std::mem::zeroed();
            if policy_forward(self.0, &input, &mut action) != 0 {
                return Err(CStr::from_ptr(policy_error(self.0)).to_string_lossy().into_owned());
            }
            Ok(std::slice::from_raw_parts(action.data.cast(), *action.shape.add(1) as usize))
        }
    }
}

impl Drop for Policy {
    fn drop(&mut self) {
        unsafe { policy_close(self.0) }
    }
}

fn main() -> Result<(), String> {
    let mut policy = Policy(unsafe { policy_open(1) });
    for value in policy.act(&[1.0; 24])? {
        println!("{value:.6}");
    }
    Ok(())
}
