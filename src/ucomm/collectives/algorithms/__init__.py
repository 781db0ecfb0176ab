"""The collective algorithms that run on point-to-point messages.

Each is a function that writes one rank's schedule with a ``ScheduleBuilder``. There is a module for
each collective, and ``selection`` picks the algorithm for a call. To add one, write the function,
list it in ``catalogue``, and give it a rule in ``selection.TABLE``. docs/architecture.md has an
example, and names the tests and pages that list the algorithms too.

Every algorithm states its cost in these terms:

* ``n`` ranks lie on ``H`` hosts, with at most ``L`` on one; ``log`` is to base 2, rounded up.
* *Rounds* is the longest chain of transfers that wait for each other.
* *Traffic* is the most that any rank sends, or receives. It counts in multiples of the whole data,
  or in blocks.

An *ordered* reduction computes each result by one ``Reduce`` over the original inputs in rank
order, so its bits depend on nothing else. On two ranks every reduction is ordered. The others may
swap operands, but give every rank of an allreduce the same bits.

A *two-level* algorithm works within each host, and among one *leader* rank of each. Some use
*rails* instead: the first ranks of all hosts form one, the second ranks another, and so on, so that
all ranks share the traffic between hosts. On a single host, each rank counts as a host of its own.
"""
