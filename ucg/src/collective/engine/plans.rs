//! The last few plans of a team. Programs repeat their calls, so most need neither checking nor
//! planning.

use ucs::Result;

use crate::collective::algorithm::{self, Algorithm, Medium, Problem, Topology};
use crate::collective::call::{Call, Kind};
use crate::collective::schedule::Schedule;
use crate::collective::shape::{Shape, Window};

const KEPT: usize = 8;

/// What serves every call of one shape, which is valid.
pub struct Plan {
    shape: Shape,
    signature: u64,
    /// The length of the longest block.
    end: usize,
    first: Window,
    is_plain: bool,
    /// The schedule in use, with the shape of its window.
    current: (Shape, Schedule),
    /// The one before it. The last window is often shorter than the others.
    other: Option<(Shape, Schedule)>,
}

impl Plan {
    /// A hash of what all ranks must agree on.
    #[inline(always)]
    pub fn signature(&self) -> u64 {
        self.signature
    }

    /// Whether it has even blocks and one window, and uses only the board.
    #[inline(always)]
    pub fn is_plain(&self) -> bool {
        self.is_plain
    }

    #[inline(always)]
    pub fn longest(&self) -> usize {
        self.end
    }

    #[inline(always)]
    pub fn first_window(&self) -> Window {
        self.first
    }

    #[inline(always)]
    pub fn after(&self, Window { skip, len }: Window) -> Option<Window> {
        (self.end - skip > len).then(|| Window { skip: skip + len, len })
    }

    #[inline(always)]
    pub fn schedule(&self) -> &Schedule {
        &self.current.1
    }
}

/// Boxed, since a program that takes turns with a few calls has them moved each time.
type Kept = Vec<Box<Plan>>;

pub struct Plans {
    topology: Topology,
    local: Medium,
    choose: Box<dyn Fn(&Problem) -> Algorithm + Send>,
    /// The bytes in a window of all of a buffer's blocks.
    window: usize,
    /// The one in use comes first.
    kept: Kept,
    /// Whether those are for calls whose hosts have [summed](Plans::set_summed) their inputs, and
    /// the plans for the other calls.
    is_summed: bool,
    set_aside: Kept,
}

impl Plans {
    pub fn new(topology: Topology) -> Self {
        // A ring's messages are a host's share of a window, and must stay long.
        let window = (topology.hosts().len() << 18).clamp(4 << 20, 16 << 20);
        Self {
            topology,
            local: Medium::LocalMessages,
            choose: Box::new(Problem::best),
            window,
            kept: Vec::new(),
            is_summed: false,
            set_aside: Vec::new(),
        }
    }

    /// Says what joins the ranks of this host.
    pub fn set_local(&mut self, medium: Medium) {
        self.local = medium;
        self.kept.clear();
    }

    /// Says whether this host's ranks have combined their inputs, and its leader's is the result.
    /// A plan must be [selected](Plans::select) afterwards.
    pub fn set_summed(&mut self, is_summed: bool) {
        if std::mem::replace(&mut self.is_summed, is_summed) != is_summed {
            std::mem::swap(&mut self.kept, &mut self.set_aside);
        }
    }

    /// Has every collective take this algorithm, which each must have.
    pub fn always(self, algorithm: Algorithm) -> Self {
        Self { choose: Box::new(move |_| algorithm), ..self }
    }

    #[cfg(test)]
    pub fn with_choices(
        self,
        window: usize,
        choose: impl Fn(&Problem) -> Algorithm + Send + 'static,
    ) -> Self {
        Self { window, choose: Box::new(choose), ..self }
    }

    #[inline(always)]
    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    #[inline(always)]
    pub fn current(&self) -> &Plan {
        &self.kept[0]
    }

    /// Whether the current plan is a [plain](Plan::is_plain) one for `call`.
    #[inline(always)]
    pub fn is_repeated(&self, call: &Call) -> bool {
        self.kept.first().is_some_and(|it| it.is_plain && it.shape.is_of_even(call))
    }

    /// Makes the plan for `call` the [current](Plans::current) one, at its first window. It fails
    /// if the call is not valid.
    #[inline(never)]
    pub fn select(&mut self, call: &Call) -> Result<()> {
        let known = self.kept.iter().position(|it| it.shape.is_of(call, Window::WHOLE));
        if known.is_none() {
            call.check(self.topology.rank(), self.topology.peers().len())?;
            let first = Window { skip: 0, len: self.step(call) };
            let (shape, current) = (Shape::of(call, Window::WHOLE), self.schedule(call, first));
            let is_plain = !call.is_uneven
                && call.longest() <= first.len
                && current.1.units() > 0
                && current.1.is_on_board();
            self.kept.truncate(KEPT - 1);
            self.kept.push(Box::new(Plan {
                shape,
                signature: call.signature(),
                end: call.longest(),
                first,
                is_plain,
                current,
                other: None,
            }));
        }
        let index = known.unwrap_or(self.kept.len() - 1);
        self.kept[..=index].rotate_right(1);
        self.move_to(call, self.kept[0].first);
        Ok(())
    }

    /// The bytes of each block in a window. It is a multiple of every element's size.
    fn step(&self, call: &Call) -> usize {
        match call.kind {
            Kind::ReduceScatter | Kind::AllGather => {
                (self.window / self.topology.peers().len()).next_multiple_of(64).max(64)
            }
            kind if kind.has_windows() => self.window,
            _ => usize::MAX,
        }
    }

    fn schedule(&self, call: &Call, window: Window) -> (Shape, Schedule) {
        let shape = Shape::of(call, window);
        let schedule =
            algorithm::plan(&shape, &self.topology, self.local, self.is_summed, &self.choose);
        (shape, schedule)
    }

    /// Gives the current plan the schedule for `window`.
    pub fn move_to(&mut self, call: &Call, window: Window) {
        if !self.kept[0].current.0.is_of(call, window) {
            let other = self.kept[0].other.take().filter(|it| it.0.is_of(call, window));
            let (wanted, plan) =
                (other.unwrap_or_else(|| self.schedule(call, window)), &mut self.kept[0]);
            plan.other = Some(std::mem::replace(&mut plan.current, wanted));
        }
    }
}
