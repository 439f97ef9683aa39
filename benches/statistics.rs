//! How the benchmarks sum up their rounds.

/// There must be at least one value.
pub fn quartiles(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarter| values[values.len() * quarter / 4])
}

/// There must be at least one value.
pub fn median(values: &[f64]) -> f64 {
    quartiles(values.iter().copied())[1]
}
