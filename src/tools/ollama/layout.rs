//! How Ollama divides layers among GPUs: over as few as will do, the roomiest first, and equally full.

/// Halvings in the search for the most even division.
const SEARCH_STEPS: u32 = 16;

/// How many of `layers` (their sizes) go to each GPU. `rooms` are the bytes that each has for layers, largest first,
/// and at least `least_gpus` take part. If the layers fit nowhere, all GPUs are overfilled alike.
pub fn divide(layers: &[u64], rooms: &[u64], least_gpus: usize) -> Vec<u32> {
    let count = (least_gpus..rooms.len()).find(|&count| fill(layers, &rooms[..count], 1.0).is_some());
    let used = &rooms[..count.unwrap_or(rooms.len())];
    // At `high`, the first GPU alone holds everything.
    let total: f64 = layers.iter().map(|&size| size as f64).sum();
    let (mut low, mut high) = match fill(layers, used, 1.0) {
        Some(_) => (0.0, 1.0),
        None => (1.0, 1.0 + total / used[0].max(1) as f64),
    };
    for _ in 0..SEARCH_STEPS {
        let middle = f64::midpoint(low, high);
        *if fill(layers, used, middle).is_some() { &mut high } else { &mut low } = middle;
    }
    let mut counts = fill(layers, used, high).unwrap_or_else(|| vec![layers.len() as u32]);
    counts.resize(rooms.len(), 0);
    counts
}

/// Fills each GPU to `level` of its room, from the last layer and the last GPU. `None` if layers are left over.
fn fill(layers: &[u64], rooms: &[u64], level: f64) -> Option<Vec<u32>> {
    let mut left = layers.iter().rev().peekable();
    let mut counts = vec![0; rooms.len()];
    for (count, room) in counts.iter_mut().zip(rooms).rev() {
        let mut room = (*room as f64 * level) as u64;
        while let Some(size) = left.next_if(|size| **size <= room) {
            room -= size;
            *count += 1;
        }
    }
    left.peek().is_none().then_some(counts)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_gpu_is_used_if_it_will_do() {
        assert_eq!(divide(&[100; 9], &[1000, 500], 1), [9, 0]);
    }

    #[test]
    fn several_gpus_are_filled_alike() {
        assert_eq!(divide(&[100; 12], &[1000, 500, 400], 1), [8, 4, 0]);
        assert_eq!(divide(&[100; 9], &[1000, 500], 2), [6, 3]);
    }

    #[test]
    fn layers_that_fit_nowhere_are_still_all_placed() {
        assert_eq!(divide(&[100; 30], &[1000, 500], 1), [20, 10]);
        assert_eq!(divide(&[100; 30], &[0, 0], 1), [30, 0]);
    }
}
