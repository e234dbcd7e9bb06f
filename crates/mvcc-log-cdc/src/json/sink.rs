//! Where JSON text is put together.

/// Unlike a `Vec`, it has bytes past its end. So a short piece is copied as a block of fixed size, which needs no call.
pub(super) trait Sink {
    /// The next `len` bytes, to be written and then [kept](Self::keep).
    fn room(&mut self, len: usize) -> &mut [u8];

    fn keep(&mut self, len: usize);

    #[inline(always)]
    fn put(&mut self, bytes: &[u8]) {
        self.room(bytes.len()).copy_from_slice(bytes);
        self.keep(bytes.len());
    }

    /// Appends the first `used` bytes.
    #[inline(always)]
    fn put_block<const N: usize>(&mut self, block: &[u8; N], used: usize) {
        self.room(N).copy_from_slice(block);
        self.keep(used);
    }
}

/// A sink that grows.
#[derive(Debug, Default)]
pub(super) struct Buffer {
    bytes: Vec<u8>,
    len: usize,
}

impl Buffer {
    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub(super) fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }

    #[inline(always)]
    pub(super) fn clear(&mut self) {
        self.len = 0;
    }

    #[cold]
    fn grow(&mut self, more: usize) -> &mut [u8] {
        // Filling touches the memory, so it goes only a little ahead.
        self.bytes.resize(self.len + more + self.len / 8, 0);
        &mut self.bytes[self.len..]
    }
}

impl Sink for Buffer {
    #[inline(always)]
    fn room(&mut self, len: usize) -> &mut [u8] {
        let range = self.len..self.len + len;
        if self.bytes.get(range.clone()).is_some() {
            &mut self.bytes[range]
        } else {
            &mut self.grow(len)[..len]
        }
    }

    #[inline(always)]
    fn keep(&mut self, len: usize) {
        self.len += len;
    }
}

/// Bytes whose start is copied as one block of fixed size, which needs no call.
#[derive(Debug)]
pub(super) struct Padded<const BLOCK: usize = 32> {
    block: [u8; BLOCK],
    used: usize,
    rest: Box<[u8]>,
}

impl<const BLOCK: usize> Padded<BLOCK> {
    pub(super) fn new(text: &str) -> Self {
        let (mut block, used) = ([0; BLOCK], text.len().min(BLOCK));
        let (start, rest) = text.as_bytes().split_at(used);
        block[..used].copy_from_slice(start);
        Self { block, used, rest: rest.into() }
    }

    pub(super) fn len(&self) -> usize {
        self.used + self.rest.len()
    }

    #[inline(always)]
    pub(super) fn write(&self, out: &mut impl Sink) {
        out.put_block(&self.block, self.used);
        if !self.rest.is_empty() {
            out.put(&self.rest);
        }
    }

    /// Writes it with another first byte.
    #[inline(always)]
    pub(super) fn write_starting(&self, first: u8, out: &mut impl Sink) {
        let mut block = self.block;
        block[0] = first;
        out.put_block(&block, self.used);
        if !self.rest.is_empty() {
            out.put(&self.rest);
        }
    }
}
