from leakguard.samples import Event


async def test_history_keeps_the_latest(events):
    for node in "abcde":
        events.add(Event("node.added", node))
    await events.flush()
    assert {event_id: event.subject for event_id, event in events.history().items()} == {2: "c", 3: "d", 4: "e"}


async def test_subscriber_sees_history_then_live_events(events):
    events.add(Event("node.added", "old"))
    await events.flush()
    async with events.subscribe() as subscription:
        events.add(Event("node.added", "new"))
        assert [(await anext(subscription)).subject for _ in range(2)] == ["old", "new"]
