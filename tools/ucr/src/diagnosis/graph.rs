//! A graph of things that wait for each other, in which all is linear in the edges.

/// Each node goes on once `needed` of those that it waits for have.
#[derive(Default)]
pub struct Graph {
    needed: Vec<usize>,
    awaited: Vec<Vec<usize>>,
}

impl Graph {
    /// Adds the next node. The others may come later.
    pub fn add(&mut self, needed: usize, awaited: Vec<usize>) {
        self.needed.push(needed);
        self.awaited.push(awaited);
    }

    /// For each node, whether it goes on.
    pub fn going(&self) -> Vec<bool> {
        let (mut needed, mut waiters) = (self.needed.clone(), vec![Vec::new(); self.needed.len()]);
        for (node, awaited) in self.awaited.iter().enumerate() {
            awaited.iter().for_each(|&it| waiters[it].push(node));
        }
        let mut released = Vec::from_iter((0..needed.len()).filter(|&node| needed[node] == 0));
        while let Some(node) = released.pop() {
            for &waiter in &waiters[node] {
                released.extend((needed[waiter] == 1).then_some(waiter));
                needed[waiter] = needed[waiter].saturating_sub(1);
            }
        }
        needed.into_iter().map(|it| it == 0).collect()
    }
}

/// Some nodes, each of which has an edge to the next, and the last to the first. The lowest comes first.
pub fn cycle(edges: Vec<Vec<usize>>) -> Option<Vec<usize>> {
    let graph = Graph { needed: edges.iter().map(Vec::len).collect(), awaited: edges };
    // What remains has an edge to something else that does.
    let (ends, mut places) = (graph.going(), vec![None; graph.needed.len()]);
    let (mut node, mut path) = (ends.iter().position(|ends| !ends)?, Vec::new());
    while places[node].is_none() {
        places[node] = Some(path.len());
        path.push(node);
        node = *graph.awaited[node].iter().find(|&&it| !ends[it])?;
    }
    let mut cycle = path.split_off(places[node]?);
    let lowest = (0..cycle.len()).min_by_key(|&place| cycle[place])?;
    cycle.rotate_left(lowest);
    Some(cycle)
}
