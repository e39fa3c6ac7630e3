"""What grows, and the path that holds it. It knows nothing of pytest.

A `Walk` goes breadth first from names that the user knows, and files each object under its shortest path, such as
`shop.app.listeners[…].request`. It runs none of the user's code, visits a bounded number of objects, and holds
nothing once it is closed. Any thread may run one.

`Rounds` finds what grows as something is repeated, for trials and `check_growth`. It measures a `Scene` between the
rounds, traces one round to find the line that adds, and has the caller's rules judge each `Addition`.

For a live service:

- `find_holder(things, is_own, coroutines, pause)` gives the path that holds most of `things`. Pass a few of the
  newest, since a large container is read from its end.
- `measure(is_own, coroutines, pause, spell)` gives the size of each container that own code reaches, by a stable key.
  Compare the counts of several calls, pass every key that grew to `causes`, and name those that remain in the next
  call's `spell`. `causes` drops what has a bound, and what lies inside another container that grew.

`is_own` is asked about a module's file, as `OwnCode.holds` is. `coroutines` are those of live tasks, whose variables
become roots too. `pause` is called after every few milliseconds of work, and may sleep, or raise to end the search.
Both results have `is_whole`, which is false if the search was cut short.
"""

from leakguard._holders.search import Holder, Sizes, causes, find_holder, measure

__all__ = ["Holder", "Sizes", "causes", "find_holder", "measure"]
