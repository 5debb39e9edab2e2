//! Requests with replies and deadlines.

use std::thread::scope;
use std::time::Duration;

use ucp::{Calls, ErrorKind, Result};

use crate::{LONG, Pair, kind, pairs, pattern, until};

const PATIENCE: Duration = Duration::from_secs(60);
const MOMENT: Duration = Duration::from_millis(5);

fn calls_of(pair: &Pair) -> Result<[Calls; 2]> {
    Ok([pair.alice.calls(7)?, pair.bob.calls(7)?])
}

#[test]
fn replies_find_their_calls_in_any_order() -> Result<()> {
    for pair in pairs() {
        let ([client, server], lengths) = (calls_of(&pair)?, [0, 8, 20_000, LONG]);
        let calls = lengths.map(|len| client.call(&pair.to_bob, pattern(len), PATIENCE));
        let mut asked = Vec::new();
        for _ in lengths {
            let call = server.next().wait()?;
            assert!(call.caller.deadline().is_some());
            asked.push((call.data.into_vec().wait()?, call.caller));
        }
        let replies = asked.iter().rev().map(|(data, caller)| caller.reply(data.repeat(2)).start());
        let replies = Vec::from_iter(replies);
        for (call, len) in calls.into_iter().zip(lengths) {
            assert!(call.wait()?.into_vec().wait()? == pattern(len).repeat(2));
        }
        replies.into_iter().try_for_each(|reply| reply.wait().map(drop))?;
    }
    Ok(())
}

#[test]
fn a_late_reply_is_discarded_and_frees_its_buffer() -> Result<()> {
    for pair in pairs() {
        let [client, server] = calls_of(&pair)?;
        let given_up = client.call(&pair.to_bob, "first", PATIENCE);
        let late = server.next().wait()?.caller;
        drop(given_up);
        let next = client.call(&pair.to_bob, "second", PATIENCE);
        let mut reply = late.reply(pattern(LONG)).start();
        until([&pair.alice, &pair.bob], || reply.is_done());
        assert_ne!(reply.wait().err().map(|it| it.error.kind()), Some(ErrorKind::TimedOut));
        server.next().wait()?.caller.reply("answer").wait()?;
        assert_eq!(next.wait()?.into_vec().wait()?, b"answer");
    }
    Ok(())
}

#[test]
fn a_call_times_out_and_is_not_served_after_that() -> Result<()> {
    for pair in pairs() {
        let [client, server] = calls_of(&pair)?;
        let error = client.call(&pair.to_bob, "first", MOMENT).wait().unwrap_err();
        assert!(
            error.kind() == ErrorKind::TimedOut && error.to_string().contains("5ms"),
            "{error}"
        );
        // The server's clock for it starts in the first progress call after it has come, which is before this does.
        pair.to_bob.send(1, ()).wait()?;
        pair.to_alice.receive(1, ()).wait()?;
        while pair.bob.progress() {}
        std::thread::sleep(MOMENT);
        let _second = client.call(&pair.to_bob, "second", PATIENCE);
        assert_eq!(server.next().wait()?.data.into_vec().wait()?, b"second");
    }
    Ok(())
}

#[test]
fn a_call_fails_at_once_when_its_server_goes() -> Result<()> {
    for pair in pairs() {
        let [client, server] = calls_of(&pair)?;
        scope(|threads| {
            let call = threads.spawn(|| client.call(&pair.to_bob, "?", PATIENCE).wait());
            drop(server.next().wait().unwrap());
            pair.bob.shut_down();
            assert_eq!(kind(call.join().unwrap()), ErrorKind::Closed);
        });
    }
    Ok(())
}

#[test]
fn a_call_refuses_another_workers_endpoint() -> Result<()> {
    let pair = crate::pair("shm");
    let [client, _] = calls_of(&pair)?;
    assert_eq!(kind(client.call(&pair.to_alice, "?", PATIENCE).wait()), ErrorKind::InvalidInput);
    Ok(())
}
