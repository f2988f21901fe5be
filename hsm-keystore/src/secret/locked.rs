//! A slab of small slots on pages that are locked in memory and left out of dumps.
//!
//! A page for each key would reach the usual limit of 8 MiB at 2,048 secrets; slots reach 65,536.

use std::alloc::{Layout, handle_alloc_error};
use std::fmt;
use std::mem::MaybeUninit;
use std::num::NonZeroUsize;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering};

use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mlock, mmap_anonymous};
use parking_lot::Mutex;

/// A value of at most 128 bytes that is never swapped or dumped, and is wiped when dropped.
///
/// Only the value's own bytes are covered, not anything it points to.
pub struct Locked<T>(NonNull<T>);

/// How much secret memory the system refused to lock.
///
/// Running into the limit must not stop a server from opening keys, so further pages are used
/// unlocked. They are still wiped and left out of dumps.
pub fn unlocked_bytes() -> usize {
    UNLOCKED_BYTES.load(Ordering::Relaxed)
}

impl<T> Locked<T> {
    pub fn new(value: T) -> Self {
        const { assert!(size_of::<T>() <= size_of::<Slot>() && align_of::<T>() <= align_of::<Slot>()) };
        let place = NonNull::from(take_slot()).cast::<T>();
        // SAFETY: the slot is ours alone, and is large and aligned enough for a `T`.
        unsafe { place.write(value) };
        Self(place)
    }
}

impl<T> Deref for Locked<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: `new` put a `T` here, which `self` owns until it is dropped.
        unsafe { self.0.as_ref() }
    }
}

impl<T> DerefMut for Locked<T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as in `deref`, and `self` is borrowed exclusively.
        unsafe { self.0.as_mut() }
    }
}

impl<T> Drop for Locked<T> {
    fn drop(&mut self) {
        // SAFETY: the value is valid and is dropped once. The pointer came from a whole `Slot`,
        // for which any bytes are valid, and nothing else refers to it.
        let slot = unsafe {
            self.0.drop_in_place();
            self.0.cast::<Slot>().as_mut()
        };
        zeroize::Zeroize::zeroize(&mut slot.0);
        FREE_SLOTS.lock().push(slot);
    }
}

impl<T: Clone> Clone for Locked<T> {
    fn clone(&self) -> Self {
        Self::new(T::clone(self))
    }
}

impl<T> fmt::Debug for Locked<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("[secret]")
    }
}

// SAFETY: a `Locked<T>` owns its `T` exactly as a `Box<T>` does.
unsafe impl<T: Send> Send for Locked<T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for Locked<T> {}

#[repr(align(64))]
struct Slot(MaybeUninit<[u8; 128]>);

/// 64 KiB: a whole number of pages everywhere, and within the smallest common lock limit.
type Chunk = [Slot; 512];

static FREE_SLOTS: Mutex<Vec<&'static mut Slot>> = Mutex::new(Vec::new());
static UNLOCKED_BYTES: AtomicUsize = AtomicUsize::new(0);

fn take_slot() -> &'static mut Slot {
    let mut free = FREE_SLOTS.lock();
    loop {
        match free.pop() {
            Some(slot) => return slot,
            None => free.extend(map_chunk()),
        }
    }
}

/// Chunks are reused and never unmapped, so the slab stays at its largest size.
fn map_chunk() -> &'static mut Chunk {
    const SIZE: NonZeroUsize = NonZeroUsize::new(size_of::<Chunk>()).unwrap();
    let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
    // SAFETY: a new private mapping, at an address of the kernel's choice, overlaps nothing, and
    // the advice does not change its content.
    let start = unsafe {
        mmap_anonymous(None, SIZE, access, MapFlags::MAP_PRIVATE)
            .and_then(|start| madvise(start, SIZE.get(), MmapAdvise::MADV_DONTDUMP).map(|()| start))
    };
    let start = start.unwrap_or_else(|_| handle_alloc_error(Layout::new::<Chunk>()));

    // SAFETY: the range is the mapping just made.
    if let Err(error) = unsafe { mlock(start, SIZE.get()) }
        && UNLOCKED_BYTES.fetch_add(SIZE.get(), Ordering::Relaxed) == 0
    {
        tracing::warn!(%error, "cannot lock more memory for keys; raise the limit (LimitMEMLOCK)");
    }
    // SAFETY: the mapping is page-aligned, as large as a `Chunk`, never unmapped and not shared.
    unsafe { start.cast::<Chunk>().as_mut() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_keep_apart_across_chunks() {
        let values: Vec<_> = (0..1500u32).map(|n| Locked::new([n; 32])).collect();
        assert!(values.iter().zip(0..).all(|(value, n)| **value == [n; 32]));
    }

    #[test]
    fn the_kernel_reports_slots_as_locked_and_undumpable() {
        let value = Locked::new(1u8);
        let address = value.0.as_ptr() as usize;
        let holds_value = |line: &str| {
            let (from, to) = line.split(' ').next()?.split_once('-')?;
            let [from, to] = [from, to].map(|bound| usize::from_str_radix(bound, 16).ok());
            Some((from?..to?).contains(&address))
        };
        let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
        let mut mapping = maps.lines().skip_while(|line| holds_value(line) != Some(true));
        let flags = mapping.find(|line| line.starts_with("VmFlags:")).unwrap();
        assert!(flags.contains(" lo") && flags.contains(" dd"), "{flags}");
    }

    #[test]
    fn freed_slots_are_wiped() {
        use std::os::unix::fs::FileExt;

        let value = Locked::new([0xa5u8; 128]);
        let address = value.0.as_ptr() as u64;
        let memory = std::fs::File::open("/proc/self/mem").unwrap();
        let marked_words = || {
            let mut slot = [0; 128];
            memory.read_exact_at(&mut slot, address).unwrap();
            slot.chunks(8).filter(|word| *word == [0xa5; 8]).count()
        };
        assert_eq!(marked_words(), 16);
        drop(value);
        assert_eq!(marked_words(), 0);
    }
}
