//! Four ranks fit a line to points that each has a part of, by gradient descent with an all-reduce.

use ucg::{Group, InPlace, Op};

fn fit(group: &Group) -> ucg::Result<[f64; 2]> {
    let own = (0..1000).skip(group.rank()).step_by(group.size()).map(|it| f64::from(it) / 1000.0);
    let points: Vec<_> = own.map(|x| (x, 3.0 * x + 2.0)).collect();
    let [mut slope, mut offset] = [0.0; 2];
    for _ in 0..500 {
        // The gradient's two parts, and the number of points.
        let mut sums = points.iter().fold([0.0; 3], |[a, b, count], (x, y)| {
            let error = slope * x + offset - y;
            [a + error * x, b + error, count + 1.0]
        });
        group.all_reduce(Op::Sum, InPlace, &mut sums).wait()?;
        // Every rank has the same bits, so their lines never drift apart.
        (slope, offset) = (slope - sums[0] / sums[2], offset - sums[1] / sums[2]);
    }
    Ok([slope, offset])
}

fn main() -> ucg::Result<()> {
    let groups = Group::threads(&ucp::Context::new()?, 4)?;
    let ranks: Vec<_> = groups.into_iter().map(|it| std::thread::spawn(move || fit(&it))).collect();
    for rank in ranks {
        let [slope, offset] = rank.join().expect("no rank panics")?;
        println!("y = {slope:.3} x + {offset:.3}");
        assert!((slope - 3.0).abs() < 1e-6 && (offset - 2.0).abs() < 1e-6);
    }
    Ok(())
}
