//! Futures, and the task that drives them.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Poll, Wake};
use std::time::{Duration, Instant};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::{Builder, Handle};
use tokio::task::{JoinSet, yield_now};
use tokio::time::sleep;
use ucp::{ByteStream, Call, Context, ErrorKind, Result, Settings, Tags};

use crate::abandon::Abandon;
use crate::{LONG, Pair, context, pair, pairs, pattern};

/// Far longer than a driver spins.
const NAP: Duration = Duration::from_millis(2);

async fn poll_once<F: Future + ?Sized>(mut future: Pin<&mut F>) -> Poll<F::Output> {
    poll_fn(|task| Poll::Ready(future.as_mut().poll(task))).await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 3)]
async fn many_tasks_share_two_workers() -> Result<()> {
    for Pair { to_bob, to_alice, .. } in pairs() {
        let mut tasks = JoinSet::<Result<()>>::new();
        for tag in 0..40 {
            let (to_bob, to_alice, len) = (to_bob.clone(), to_alice.clone(), 1 << (tag % 20));
            tasks.spawn(async move {
                let bytes = to_alice.claim(tag).await?.into_vec().await?;
                Ok(to_alice.send(tag, bytes).await.map(drop)?)
            });
            tasks.spawn(async move {
                let sent = to_bob.send(tag, pattern(len)).await?;
                assert!(to_bob.receive(tag, vec![0u8; len]).await?.0 == sent);
                Ok(())
            });
        }
        tasks.join_all().await.into_iter().collect::<Result<()>>()?;
    }
    Ok(())
}

#[tokio::test]
async fn select_loses_no_message() -> Result<()> {
    for Pair { bob, to_bob, .. } in pairs() {
        let inbox = bob.inbox(1)?;
        for round in 0..50u8 {
            let (mut claim, mut call) = (bob.claim(1), inbox.next());
            let mut posted = bob.receive(2, vec![0u8]).start();
            tokio::select! {
                biased;
                _ = &mut claim => panic!("nothing has been sent"),
                _ = &mut call => panic!("nothing has been sent"),
                _ = &mut posted => panic!("nothing has been sent"),
                () = yield_now() => {}
            }
            to_bob.send(1, vec![round]).await?;
            to_bob.send_active(1, &[round], ()).await?;
            to_bob.send(2, vec![round]).await?;
            assert_eq!(posted.await?.0, [round]);
            // Their messages have arrived and woken them, and they lose the race.
            drop((claim, call));
            assert_eq!(bob.claim(1).await?.into_vec().await?, [round]);
            assert_eq!(inbox.next().await?.header, [round]);
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_time_out_wakes_a_sleeping_driver_and_returns_the_buffer() {
    let bob = pair("shm").bob;
    let failed = bob.receive(1, vec![7u8]).timeout(5 * NAP).await.unwrap_err();
    assert_eq!((failed.error.kind(), failed.buffer), (ErrorKind::TimedOut, vec![7]));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_stream_echoes_until_it_is_shut_down() -> std::io::Result<()> {
    for transport in ["shm", "tcp"] {
        let (server, client) = (context(transport).worker()?, context(transport).worker()?);
        let listener = server.listen("127.0.0.1:0")?;
        let stream = ByteStream::new(client.connect(listener.address(), b"")?);
        let echo = tokio::spawn(async move {
            let stream = ByteStream::new(server.accept(listener.next().await?)?);
            let (mut from, mut to) = tokio::io::split(stream);
            tokio::io::copy(&mut from, &mut to).await
        });
        let ((mut from, mut to), mut answer) = (tokio::io::split(stream), Vec::new());
        let write = async {
            to.write_all(&pattern(LONG + 1)).await?;
            to.shutdown().await
        };
        tokio::try_join!(write, from.read_to_end(&mut answer))?;
        assert!(answer == pattern(LONG + 1) && echo.await?? == LONG as u64 + 1);
        assert_eq!(to.write(b"late").await.unwrap_err().kind(), std::io::ErrorKind::BrokenPipe);
    }
    Ok(())
}

#[test]
fn a_worker_outlives_a_runtime_and_serves_two_at_once() {
    let Pair { bob, to_bob, .. } = pair("shm");
    let round = || async {
        let send = async {
            sleep(NAP).await;
            to_bob.send(1, ()).await
        };
        tokio::try_join!(bob.receive(1, ()).start(), send).unwrap();
    };
    let runtime = || Builder::new_current_thread().enable_all().build().unwrap();
    runtime().block_on(round());
    let (first, second) = (runtime(), runtime());
    [&first, &second, &first].into_iter().for_each(|runtime| runtime.block_on(round()));
}

#[tokio::test]
async fn the_last_handle_ends_the_driver_without_waiting_for_a_stuck_peer() -> Result<()> {
    let mut settings = Settings::default();
    settings.set("UCX_NET_DEVICES", "lo")?;
    settings.set("UCR_SERVICE_THREAD", "n")?;
    settings.set("UCR_CLOSE_TIMEOUT", "60s")?;
    let context = Context::with_settings(settings)?;
    let (alice, bob) = (context.worker()?, context.worker()?);
    let mut send = alice.endpoint(bob.address())?.send(1, "last words").start();
    assert!(poll_once(Pin::new(&mut send)).await.is_pending());
    let tasks = || Handle::current().metrics().num_alive_tasks();
    assert_eq!(tasks(), 1);

    // Bob answers nothing until this thread goes on, so a drop that waited would lose the message.
    drop((send, alice));
    while tasks() > 0 {
        yield_now().await;
    }
    assert_eq!(bob.claim(1).await?.into_vec().await?, b"last words");
    Ok(())
}

/// The processor time that all of this process's threads have had.
fn usage() -> Duration {
    let threads = std::fs::read_dir("/proc/self/task").unwrap().flatten();
    let times = threads.flat_map(|thread| std::fs::read_to_string(thread.path().join("schedstat")));
    Duration::from_nanos(times.flat_map(|it| it.split(' ').next()?.parse::<u64>().ok()).sum())
}

/// It runs again in a process of its own, where every thread counts: the clients' and UCR's too.
#[test]
fn an_idle_server_with_clients_uses_under_a_hundredth_of_a_core() -> Result<()> {
    if std::env::var_os("UCR_TEST_CHILD").is_none() {
        let mut alone = std::process::Command::new(std::env::current_exe().unwrap());
        alone.args(["an_idle_server_with_clients", "--nocapture"]).env("UCR_TEST_CHILD", "1");
        let printed = String::from_utf8(alone.output().unwrap().stdout).unwrap();
        println!("{printed}");
        assert!(printed.contains("1 passed"));
        return Ok(());
    }
    let runtime = Builder::new_multi_thread().enable_all().build().unwrap();
    let server = context("shm,tcp").worker()?;
    let listener = server.listen("127.0.0.1:0")?;
    let callers = [context("shm").worker()?, context("tcp").worker()?];
    let clients = (0..20).map(|it| callers[it % 2].connect(listener.address(), b""));
    let clients = clients.collect::<Result<Vec<_>>>()?;
    runtime.spawn(async move {
        while let Ok(request) = listener.next().await {
            let client = server.accept(request).unwrap();
            tokio::spawn(async move { while client.claim(1).await.is_ok() {} });
        }
    });
    clients.iter().try_for_each(|client| client.send_synchronous(1, ()).wait())?;
    std::thread::sleep(Duration::from_millis(500));

    let (before, start) = (usage(), Instant::now());
    std::thread::sleep(Duration::from_secs(2));
    let (busy, elapsed) = (usage() - before, start.elapsed());
    println!("the idle server ran for {busy:?} of {elapsed:?}");
    assert!(!before.is_zero() && busy < elapsed / 100);
    clients.iter().try_for_each(|client| client.send_synchronous(1, ()).wait())
}

/// Gives up a client and a server after each number of polls, until they need no more.
async fn abandon_futures(abandon: Abandon) {
    for transport in ["shm", "tcp"] {
        'stages: for polls in 0.. {
            let Pair { alice, bob, to_bob, to_alice } = pair(transport);
            let conversation = async move {
                let (listener, inbox) = (bob.listen("127.0.0.1:0")?, bob.inbox(1)?);
                let client = async {
                    to_bob.send(1, pattern(100_000)).await?;
                    to_bob.send_active(1, b"", pattern(100_000)).await?;
                    let mut stream = ByteStream::new(alice.connect(listener.address(), b"")?);
                    stream.write_all(&pattern(20_000)).await
                };
                let server = async {
                    to_alice.claim(1).await?.into_vec().await?;
                    inbox.next().await?.data.into_vec().await?;
                    let mut stream = ByteStream::new(bob.accept(listener.next().await?)?);
                    stream.read_to_end(&mut Vec::new()).await
                };
                tokio::try_join!(client, server).map(|((), len)| len)
            };
            let mut conversation = Box::pin(conversation);
            for _ in 0..polls {
                if let Poll::Ready(len) = poll_once(conversation.as_mut()).await {
                    assert_eq!(len.unwrap(), 20_000);
                    break 'stages;
                }
                sleep(NAP).await;
            }
            abandon(Box::new(conversation));
        }
    }
}

#[tokio::test]
async fn dropping_a_future_after_any_poll_is_harmless() {
    abandon_futures(drop).await;
}

#[tokio::test]
async fn forgetting_a_future_after_any_poll_is_harmless() {
    abandon_futures(std::mem::forget).await;
}

#[test]
fn a_runtime_that_is_run_no_more_leaves_the_others_able_to_wake() -> Result<()> {
    let mut settings = crate::context("shm").settings().clone();
    settings.set("UCR_SERVICE_THREAD", "n")?;
    let worker = ucp::Context::with_settings(settings)?.worker()?;
    let myself = worker.endpoint(worker.address())?;
    myself.send(0, ()).wait()?;
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (theirs, (woken, news)) = (worker.clone(), std::sync::mpsc::channel());
    std::thread::spawn(move || {
        woken.send(runtime().block_on(async { theirs.claim(1).await.is_ok() }))
    });
    // By now that driver sleeps, and the worker's timers have run out.
    std::thread::sleep(Duration::from_millis(500));
    let idle = runtime();
    idle.block_on(async {
        tokio::select! { biased; _ = worker.claim(2) => {}, () = tokio::task::yield_now() => {} }
    });
    myself.send(1, ()).wait()?;
    worker.progress();
    assert_eq!(news.recv_timeout(Duration::from_secs(60)), Ok(true));
    Ok(())
}

#[tokio::test]
async fn a_message_wakes_only_the_claims_that_it_may_be_for() -> Result<()> {
    struct Count(AtomicUsize);
    impl Wake for Count {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, Relaxed);
        }
    }
    let Pair { bob, to_bob, to_alice, .. } = pair("shm");
    let to_myself = bob.endpoint(bob.address())?;
    let masked = |tag| Tags { tag, mask: 0xf0 };
    let for_others = [bob.claim(2), to_myself.claim(0x11), bob.claim(masked(0x20))];
    let for_it = [bob.claim(0x11), to_alice.claim(0x11), to_alice.claim(masked(0x10))];
    let mut claims = Vec::new();
    for mut claim in for_others.into_iter().chain(for_it) {
        let count = Arc::new(Count(AtomicUsize::new(0)));
        let waker = count.clone().into();
        assert!(
            Pin::new(&mut claim).poll(&mut std::task::Context::from_waker(&waker)).is_pending()
        );
        claims.push((claim, count));
    }
    to_bob.send(0x11, ()).await?;
    bob.probe(0x11).await?;
    let woken = Vec::from_iter(claims.iter().map(|(_, count)| count.0.load(Relaxed)));
    assert_eq!(woken, [0, 0, 0, 1, 1, 1]);
    Ok(())
}

#[tokio::test]
async fn a_dial_and_a_call_are_awaited_beside_their_server() -> Result<()> {
    let [client, server] = [(); 2].map(|()| context("shm,tcp").worker().unwrap());
    let (listener, asked, calls) =
        (server.listen("127.0.0.1:0")?, server.calls(1)?, client.calls(1)?);
    let name = format!("localhost:{}", listener.address().port());
    let serving = tokio::spawn(async move {
        let _client = server.accept(listener.next().await?)?;
        let Call { data, caller } = asked.next().await?;
        Ok::<_, ucp::Error>(caller.reply(data.into_vec().await?).await.map(drop)?)
    });
    let to_server = client.dial(name, b"").await?;
    let reply = calls.call(&to_server, pattern(LONG), Duration::from_secs(60)).await?;
    assert!(reply.into_vec().await? == pattern(LONG));
    serving.await.unwrap()
}
