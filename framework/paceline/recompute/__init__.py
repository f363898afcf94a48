"""Keeps training under `memory.budget`, by dropping saved tensors and recomputing them in backward.

Here a *pass* is one forward pass with its backward pass, and a *value* is the content of one storage between
two writes. The script's code never runs twice: only single ops are replayed.

One budgeted pass goes through the files in this order:

1. budget.py: `Budget.forward` opens the pass, and asks plan_cache.py for a plan that covers it.
2. executor.py: a `PlanExecutor` installs a `Tape`, and becomes the `Policy` that decides what it drops.
3. tape.py: the tape sees every op. For each one that ops.py allows, it stores a `Recipe` (values.py), and it
   gives autograd a handle in place of each saved tensor.
4. With a plan, the executor drops the values that the plan names. With none, or once the ops differ from the
   plan's, evictor.py evicts before each op that would go over the budget. gauge.py measures the memory, and
   on a GPU caps the allocator's cache.
5. replay.py: when backward unpacks a handle whose value is absent, its recipes run again.

A pass that starts with no plan also yields the plan for the next one:

6. tracer.py records it as a `PassTrace` (trace.py), with an estimate of each op's cost.
7. review.py refuses a budget that no plan can meet, before the first optimizer step.
8. planner.py searches for the values to keep. milp.py proposes a start, and simulator.py scores each choice.
9. plan_cache.py keeps the plan, shares it with the other ranks, and saves it in budget.json.
"""
