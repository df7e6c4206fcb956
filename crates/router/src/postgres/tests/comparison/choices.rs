//! The choices from which a case is made. A smaller one is always the simpler, so a case shrinks with them.

pub struct Choices {
    pub made: Vec<u32>,
    next: usize,
    /// Without it, choices past those that are given are 0.
    random: Option<fastrand::Rng>,
}

impl Choices {
    pub fn seeded(seed: u64) -> Self {
        Self { made: Vec::new(), next: 0, random: Some(fastrand::Rng::with_seed(seed)) }
    }

    pub fn given(made: Vec<u32>) -> Self {
        Self { made, next: 0, random: None }
    }

    pub fn below(&mut self, count: u32) -> u32 {
        self.made.extend(self.random.as_mut().map(|random| random.u32(..count)));
        self.next += 1;
        self.made.get(self.next - 1).map_or(0, |choice| choice % count)
    }

    pub fn one_in(&mut self, count: u32) -> bool {
        self.below(count) == count - 1
    }

    pub fn pick<T: Clone>(&mut self, items: &[T]) -> T {
        items[self.below(items.len() as u32) as usize].clone()
    }
}

/// Drops and zeroes choices for as long as `fails` holds.
pub async fn shrink(mut made: Vec<u32>, mut fails: impl AsyncFnMut(Choices) -> bool) -> Choices {
    for length in [32, 8, 4, 2, 1, 8, 3, 2, 1] {
        let mut start = 0;
        while start < made.len() {
            let (span, mut dropped, mut zeroed) = (start..made.len().min(start + length), made.clone(), made.clone());
            dropped.drain(span.clone());
            zeroed[span].fill(0);
            if fails(Choices::given(dropped.clone())).await {
                made = dropped;
                continue;
            }
            if zeroed != made && fails(Choices::given(zeroed.clone())).await {
                made = zeroed;
            }
            start += 1;
        }
    }
    Choices::given(made)
}

#[tokio::test]
async fn a_case_shrinks_to_the_choices_that_make_it_fail() {
    let fails = async |mut choices: Choices| (0..5).any(|_| choices.below(10) == 7);
    assert_eq!(shrink(vec![3, 9, 1, 7, 2, 7, 4], fails).await.made, [7]);
}
