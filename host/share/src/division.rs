//! Weighted max-min division. The core uses it for guarantees, and policies for shares.

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Claim {
    pub weight: f64,
    pub min: u64,
    pub max: u64,
}

impl Claim {
    fn at(self, level: f64) -> u64 {
        ((self.weight * level) as u64).max(self.min).min(self.max)
    }
}

/// Gives each claim its weight times a common level, kept between its bounds, at the highest level
/// that `total` allows. Minima that add up to more than `total` are scaled down.
pub fn divide(total: u64, claims: &[Claim]) -> Vec<u64> {
    let sum = |level| claims.iter().map(|claim| u128::from(claim.at(level))).sum::<u128>();
    let least = sum(0.0);
    if least > u128::from(total) {
        let scaled = |claim: &Claim| u128::from(claim.at(0.0)) * u128::from(total) / least;
        return claims.iter().map(|claim| scaled(claim) as u64).collect();
    }
    // Positive floats sort as their bits do, so this finds the level exactly, whatever the weights.
    let (mut fits, mut too_high) = (0, f64::INFINITY.to_bits());
    while too_high - fits > 1 {
        let middle = fits + (too_high - fits) / 2;
        if sum(f64::from_bits(middle)) <= u128::from(total) {
            fits = middle;
        } else {
            too_high = middle;
        }
    }
    claims.iter().map(|claim| claim.at(f64::from_bits(fits))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claim(weight: f64, min: u64) -> Claim {
        Claim { weight, min, max: u64::MAX }
    }

    #[test]
    fn minima_that_do_not_fit_are_scaled_down() {
        assert_eq!(divide(40, &[claim(1.0, 60), claim(1.0, 20), claim(1.0, 0)]), [30, 10, 0]);
    }

    #[test]
    fn extreme_weights_stay_within_the_total() {
        assert_eq!(divide(100, &[claim(0.0, 5), claim(1e7, 0), claim(1e-7, 0)]), [5, 95, 0]);
        assert_eq!(divide(100, &[claim(0.0, 0), claim(0.0, 7)]), [0, 7]);
    }
}
