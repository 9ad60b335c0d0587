// The same six numbers in each of Rust's ways to own or borrow them.
use std::rc::Rc;
use std::sync::Arc;

struct Point {
    x: f32,
    y: f32,
    z: f32,
}

struct Tensor {
    data: Vec<f32>,
    shape: Vec<usize>,
}

#[no_mangle]
#[inline(never)]
pub extern "C" fn checkpoint() {}

fn main() {
    let mut vector: Vec<f32> = Vec::with_capacity(10);
    vector.extend((1..=6).map(|n| n as f32 / 2.0));
    let bytes: Vec<u8> = vector.iter().flat_map(|each| each.to_le_bytes()).collect();
    std::fs::write("expected.bin", bytes).unwrap();
    let mut copy = vector.clone();
    let slice = &vector[..];
    let mutable = &mut copy[..];
    let borrowed = &vector;
    let boxed: Box<[f32]> = slice.into();
    let counted = Rc::new(vector.clone());
    let shared: Arc<[f32]> = slice.into();
    let rows = vec![[slice[0], slice[1], slice[2]], [slice[3], slice[4], slice[5]]];
    let first_row = &rows[0];
    let points: Vec<Point> = rows.iter().map(|&[x, y, z]| Point { x, y, z }).collect();
    let nested = vec![vec![], vector.clone()];
    let tensor = Tensor { data: vector.clone(), shape: vec![2, 3] };
    let signed = vec![-1i8, 2];
    let empty: Vec<f32> = Vec::new();
    let n = 1usize;
    checkpoint();
}
