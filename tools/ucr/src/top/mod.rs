//! `ucr top`: the live processes in a terminal. One thread asks them and one reads the keys, so neither holds up the
//! other.

mod rows;
mod screen;

use std::io::{IsTerminal, stdout};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event};
use ucs::{OsContext, Result, error};

use self::screen::Screen;
use crate::ask;
use crate::diagnosis::Process;

const SHORTEST: Duration = Duration::from_millis(100);

/// Watch running processes: their rates, queues and fallbacks
#[derive(clap::Args)]
#[command(after_help = "Examples:
  ucr top                        all your processes on this host
  ucr top 4711 --interval 5s     one, less often")]
pub struct Options {
    /// The processes to watch, or their launcher. By default, all of yours
    #[arg(value_name = "PID")]
    processes: Vec<u32>,
    /// The time between two looks
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = crate::setting::<Duration>)]
    interval: Duration,
}

enum News {
    Sample(Result<Vec<Process>>),
    Input(Result<Event>),
}

pub fn watch(options: Options) -> Result<()> {
    ask::check(&options.processes)?;
    if !stdout().is_terminal() {
        return Err(error!(
            InvalidUsage,
            "`ucr top` needs a terminal; in a script use `ucr inspect --json`"
        ));
    }
    let mut terminal = ratatui::try_init().os("set up the terminal")?;
    let (samples, news) = mpsc::sync_channel(0);
    let keys = samples.clone();
    std::thread::spawn(move || {
        while samples.send(News::Sample(ask::processes(&options.processes))).is_ok() {
            std::thread::sleep(options.interval.max(SHORTEST));
        }
    });
    std::thread::spawn(
        move || while keys.send(News::Input(event::read().os("read the keys"))).is_ok() {},
    );
    let result = show(&mut terminal, &news);
    ratatui::restore();
    result
}

fn show(terminal: &mut DefaultTerminal, news: &Receiver<News>) -> Result<()> {
    let mut screen = Screen::default();
    for news in news {
        match news {
            News::Sample(processes) => screen.update(processes?),
            News::Input(event) => {
                if event?.as_key_press_event().is_some_and(|key| !screen.press(key)) {
                    break;
                }
            }
        }
        terminal.draw(|frame| screen.draw(frame)).os("write to the terminal")?;
    }
    Ok(())
}
