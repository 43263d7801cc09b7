//! Exposes llguidance's C API and an image decoder as a static library. llama.cpp is built as a side
//! effect of its `-sys` crate, and linked by CMake as shared libraries.

use image::{DynamicImage, ImageDecoder, ImageReader, RgbaImage};
use std::{error::Error, ffi::c_void, io::Cursor, panic::catch_unwind};

pub use llguidance::ffi::*;

fn decode(bytes: &[u8], most_pixels: u64, longest_side: u32) -> Result<RgbaImage, Box<dyn Error>> {
    let mut decoder = ImageReader::new(Cursor::new(bytes)).with_guessed_format()?.into_decoder()?;
    let (width, height) = decoder.dimensions();
    if u64::from(width) * u64::from(height) > most_pixels {
        return Err(format!("it has {width} by {height} pixels, and the limit is {most_pixels}").into());
    }
    let orientation = decoder.orientation()?;
    let mut picture = DynamicImage::from_decoder(decoder)?;
    if width.max(height) > longest_side {
        picture = picture.thumbnail(longest_side, longest_side);
    }
    picture.apply_orientation(orientation);
    Ok(picture.into_rgba8())
}

/// Gives `take` the upright RGBA pixels; or, with a width of 0, the text of an error.
///
/// # Safety
/// `bytes` must point to `length` bytes, and `take` must not throw.
#[no_mangle]
pub unsafe extern "C" fn llamaloop_decode_image(
    bytes: *const u8,
    length: usize,
    most_pixels: u64,
    longest_side: u32,
    taker: *mut c_void,
    take: extern "C" fn(*mut c_void, u32, u32, *const u8, usize),
) {
    let bytes = std::slice::from_raw_parts(bytes, length);
    let decoded = catch_unwind(|| decode(bytes, most_pixels, longest_side).map_err(|error| error.to_string()));
    match decoded.unwrap_or_else(|_| Err("it is damaged".into())) {
        Ok(pixels) => take(taker, pixels.width(), pixels.height(), pixels.as_ptr(), pixels.len()),
        Err(reason) => take(taker, 0, 0, reason.as_ptr(), reason.len()),
    }
}
