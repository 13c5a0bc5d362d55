"""Small programs that keep state from call to call, in the ways that users write it.

Each is a `forward(self, x)`, with the attributes that its module starts with.
"""

import collections
import contextvars
import copy
import dataclasses
import enum
import functools
import itertools
import math
import random
import types
import warnings

import numpy as np
import torch
from torch import nn

CARRIED = {}  # the program follows eager
UNUSED = {}  # so it does, and no result depends on the state
REFUSED = {}  # with the name that the error gives


def case(table, /, *named, **attributes):
    def register(forward):
        def make():
            torch.manual_seed(0)
            module = type("Stateful", (nn.Module,), {"forward": forward, "shared": 0})()
            for name, value in copy.deepcopy(attributes).items():
                setattr(module, name, value() if isinstance(value, types.FunctionType) else value)
            return module

        table[forward.__name__] = (make, *named)

    return register


carried, unused, refused = (functools.partial(case, table) for table in (CARRIED, UNUSED, REFUSED))


class Meter:
    def __init__(self):
        self.total, self.count = 0, 0

    def update(self, value):
        self.total += value
        self.count += 1

    @property
    def mean(self):
        return self.total / self.count


@dataclasses.dataclass(slots=True)
class Slotted:
    steps: int = 0
    last: torch.Tensor | None = None


class Mode(enum.Enum):
    COLD, WARM, HOT = range(3)


Pair = collections.namedtuple("Pair", "h c")
VARIABLE = contextvars.ContextVar("calls", default=0)


def counter():
    count = 0

    def tick():
        nonlocal count
        count += 1
        return count

    return tick


def global_counter():
    scope = {"calls": 0}
    exec("def tick():\n global calls\n calls += 1\n return calls", scope)
    return scope["tick"]


def layers():
    return nn.ModuleList(nn.Linear(4, 4) for _ in range(3))


# Numbers


@carried(n=0)
def a_counter(self, x):
    self.n += 1
    return x * self.n


@carried()
def a_counter_that_starts_in_the_class(self, x):
    self.shared += 1
    return x * self.shared


@carried()
def a_counter_of_the_class(self, x):
    type(self).shared += 1
    return x * self.shared


@carried(tick=counter)
def a_counter_in_a_closure(self, x):
    return x * self.tick()


@carried(tick=global_counter)
def a_global_counter(self, x):
    return x * self.tick()


@carried(tick=None)
def a_closure_made_on_the_first_call(self, x):
    self.tick = self.tick or counter()
    return x * self.tick()


@carried(n=0)
def a_threshold_on_the_third_call(self, x):
    self.n += 1
    return x * 2 if self.n >= 3 else x


@carried(n=0)
def a_threshold_on_the_hundredth_call(self, x):
    self.n += 1
    return -x if self.n == 100 else x


@carried(n=0)
def a_period_of_seven(self, x):
    self.n += 1
    return x.sin() if self.n % 7 == 0 else x


@carried(at=0, layers=layers)
def layers_in_turn(self, x):
    self.at = (self.at + 1) % 3
    return self.layers[self.at](x)


@carried(n=0, factors=[1.0, 2.0, 5.0])
def a_table_in_turn(self, x):
    self.n += 1
    return x * self.factors[self.n % 3]


@carried(rate=1.0)
def a_decay(self, x):
    self.rate = max(self.rate * 0.9, 0.01)
    return x * self.rate


@carried(step=0)
def a_schedule(self, x):
    self.step += 1
    return x * min(1.0, self.step / 10) * math.cos(self.step / 7)


@carried(peak=-math.inf)
def a_running_maximum(self, x):
    self.peak = max(self.peak, x.max().item())
    return x / self.peak


@carried(meter=Meter())
def a_helper_object(self, x):
    self.meter.update(x.mean().item())
    return x - self.meter.mean


@carried(scale=np.float64(1))
def a_numpy_scalar(self, x):
    self.scale = self.scale * 0.99
    return x * self.scale


@carried(counts=collections.Counter())
def a_table_of_counts(self, x):
    self.counts["calls"] += 1
    return x * self.counts["calls"]


@carried(box=[0, "label"])
def a_number_in_a_list(self, x):
    self.box[0] += 2
    return x + self.box[0]


@carried(pair=(0, 1))
def numbers_in_a_tuple(self, x):
    self.pair = self.pair[1], sum(self.pair) % 1000
    return x * self.pair[0]


@carried(seed=1)
def a_generator_written_by_hand(self, x):
    self.seed = (1103515245 * self.seed + 12345) % 2**31
    return x + self.seed / 2**31


@carried(n=2**31 - 3)
def a_counter_that_is_returned(self, x):
    self.n += 1
    return x.clone(), self.n, self.n > 2**31


@carried(at=0, ring=torch.zeros(5, 4))
def a_ring_buffer(self, x):
    self.ring[self.at] = x
    self.at = (self.at + 1) % 5
    return self.ring.mean(0)


@carried(meters=[Meter() for _ in range(10)])
def a_branch_in_each_of_many_layers(self, x):
    for meter in self.meters:
        meter.count += 1
        x = x + 1 if meter.count > 5 else x * 2
    return x


@carried(a=0, b=0)
def two_counters_that_part_late(self, x):
    self.a += 1
    self.b += 1 if self.a < 50 else 2
    return x * self.a + self.b


# Flags and other values that settle


@carried(offset=None)
def a_calibration(self, x):
    if self.offset is None:
        self.offset = x.mean().item()
    return x - self.offset


@carried(helper=types.SimpleNamespace(ready=False))
def a_flag_on_a_helper(self, x):
    ready, self.helper.ready = self.helper.ready, True
    return x * 2 if ready else x


@carried(odd=False)
def a_toggle(self, x):
    self.odd = not self.odd
    return x if self.odd else -x


@carried(alarm=False)
def a_flag_that_one_path_sets_and_another_reads(self, x):
    if x[0] > 1:
        self.alarm = True
        return x * 0
    return x + 100 if self.alarm else x


@carried(alarm=False)
def a_flag_that_the_first_path_reads(self, x):
    if x[0] < 1:
        return x + 100 if self.alarm else x
    self.alarm = True
    return x * 0


@carried(mode="cold")
def a_mode_as_a_string(self, x):
    self.mode = {"cold": "warm", "warm": "hot", "hot": "done", "done": "done"}[self.mode]
    return x * len(self.mode)


@carried(mode=Mode.COLD)
def a_mode_as_an_enum(self, x):
    result, self.mode = x * self.mode.value, Mode.HOT if self.mode is Mode.WARM else Mode.WARM
    return result


@carried(seen=set())
def a_set_of_shapes(self, x):
    new = x.shape not in self.seen
    self.seen.add(x.shape)
    return x * 2 if new else x


@carried(cache={})
def whether_a_dict_is_empty(self, x):
    result = x * 2 if self.cache else x
    self.cache["used"] = True
    return result


@carried(table=collections.OrderedDict(a=1, b=2, c=3))
def the_order_of_a_dict(self, x):
    self.table.move_to_end(key := next(iter(self.table)))
    return x * self.table[key]


@carried(queue=collections.deque([1.0, 2.0, 5.0]))
def a_deque_that_rotates(self, x):
    self.queue.rotate()
    return x * self.queue[0]


@carried(todo=[3, 2, 1])
def a_list_that_runs_out(self, x):
    return x * (self.todo.pop() if self.todo else 7)


@carried(once=True)
def an_attribute_that_is_deleted(self, x):
    if hasattr(self, "once"):
        del self.once
        return x * 3
    return x + 1


@carried(act=nn.ReLU(), other=nn.Tanh())
def submodules_that_swap(self, x):
    self.act, self.other = self.other, self.act
    return self.act(x)


@carried(norm=nn.BatchNorm1d(2))
def a_submodule_that_is_frozen_after_one_call(self, x):
    result = self.norm(x.view(2, 2))
    self.norm.eval()
    return result


@carried(inner=nn.Identity(), hooked=False)
def a_hook_installed_once(self, x):
    x = self.inner(x + 1)
    if not self.hooked:
        self.hooked = True
        self.inner.register_forward_hook(lambda module, args, y: y * 2)
    return x


# Tensors


@carried(cache=None)
def a_tensor_in_an_object_made_on_the_first_call(self, x):
    if self.cache is None:
        self.cache = types.SimpleNamespace(total=torch.zeros(4))
    self.cache.total = self.cache.total + x
    return self.cache.total * 1


@carried(**dict.fromkeys(("h0", "h"), torch.ones(4)))
def two_names_of_which_one_is_rebound(self, x):
    self.h = self.h + x
    return self.h0 + self.h


@carried(a=None, b=None)
def two_names_for_a_tensor_that_changes_in_place(self, x):
    if self.a is None:
        self.a = self.b = torch.zeros(4)
    self.a.add_(x)
    return self.b * 1


@carried(h0=torch.ones(4), h=None, n=0)
def a_state_that_is_reset(self, x):
    self.h = self.h0 if self.n % 4 == 0 else self.h * x
    self.n += 1
    return self.h + self.h0


@carried(total=None, odd=False)
def a_tensor_that_is_made_again_and_again(self, x):
    if self.total is None:
        self.total = torch.zeros(4)
    result = self.total.add_(x) * 1
    self.total, self.odd = None if self.odd else self.total, not self.odd
    return result


@carried(front=torch.zeros(4), back=torch.ones(4))
def tensors_that_swap(self, x):
    self.front, self.back = self.back, self.front
    return self.front.add_(x) - self.back


@carried(older=None, old=None)
def a_delay_of_two_calls(self, x):
    result = x if self.older is None else x - self.older
    self.older, self.old = self.old, x.clone()
    return result


@carried(state=Pair(torch.zeros(4), torch.ones(4)))
def a_named_tuple_of_tensors(self, x):
    self.state = Pair(self.state.c * x, self.state.h + x)
    return self.state.h * 1


@carried(state=Slotted())
def an_object_with_slots(self, x):
    self.state.steps += 1
    result = x if self.state.last is None else x + self.state.last / self.state.steps
    self.state.last = x * 2
    return result


@carried(window=collections.deque(maxlen=4))
def a_window_of_tensors(self, x):
    self.window.append(x * 1)
    return torch.stack(list(self.window)).mean(0)


@carried(window=[])
def a_window_of_floats(self, x):
    self.window = [*self.window[-4:], x.mean().item()]
    return x - sum(self.window) / len(self.window)


@carried(past=torch.zeros(0, 4))
def a_cache_that_grows_to_a_limit(self, x):
    self.past = torch.cat([self.past, x[None]])[-3:]
    return self.past.sum(0)


@carried(cache={})
def a_cache_by_shape(self, x):
    if x.shape not in self.cache:
        self.cache[x.shape] = x.abs()
    return x / self.cache[x.shape]


@carried()
def a_layer_made_on_the_first_call(self, x):
    if not hasattr(self, "layer"):
        self.layer = nn.Linear(4, 2)
    return self.layer(x)


@carried(table=None)
def a_numpy_table_made_on_the_first_call(self, x):
    if self.table is None:
        self.table = np.arange(4, dtype=np.float32)
    return x + torch.tensor(self.table)


@carried(total=0)
def a_number_that_becomes_a_tensor(self, x):
    self.total = self.total + x
    return self.total * 1


@carried(best=None)
def a_tensor_that_only_some_calls_make(self, x):
    if x[0] > 1:
        self.best = x * 1
    return x if self.best is None else x - self.best


# State that no result depends on


@unused(calls=0, rows=0, total=0.0)
def statistics(self, x):
    self.calls += 1
    self.rows += len(x)
    self.total += x.sum().item()
    self.last, self.text = x, f"call {self.calls}: {x.mean():.2f}"
    return x * 2


@unused(log=[], recent=collections.deque(maxlen=100), seen=set())
def logs(self, x):
    self.log.append(x.mean().item())
    self.recent.append(x)
    self.seen.add(x.shape)
    return x * 2


@unused(logs=collections.defaultdict(list))
def logs_made_on_the_first_call(self, x):
    self.logs["mean"].append(x.mean().item())
    self.logs["input"].append(x)
    return x * 2


@unused(log=[])
def a_log_that_is_averaged_and_trimmed(self, x):
    self.log.append(x.mean().item())
    if len(self.log) > 100:
        self.log.pop(0)
    self.mean = sum(self.log) / len(self.log)
    return x * 2


@unused(records=[])
def records_that_are_trimmed(self, x):
    self.records.append({"input": x})
    if len(self.records) > 100:
        self.records.pop(0)
    return x * 2 if isinstance(self.records, list) and type(self.records) is list else x


@unused(log=(), text="")
def a_tuple_and_a_text_that_grow(self, x):
    self.log += (x.mean().item(),)
    self.text += "."
    return x * 2


@unused(log={}, step=0)
def a_log_by_step(self, x):
    self.log[self.step] = self.log[f"step {self.step}"] = x.mean().item()
    self.step += 1
    return x * 2


@unused(warned=False, calls=0)
def a_warning_and_a_report(self, x):
    self.calls += 1
    if not self.warned:
        self.warned = True
        warnings.warn("once", stacklevel=1)
    if self.calls % 1000 == 0:
        print(self.calls)
    return x * 2


@unused(calls=np.int64(0), total=0.0)
def numbers_that_only_python_can_work_out(self, x):
    self.calls += 1
    self.total = round(self.total + x.sum().item(), 2)
    return x * 2


@unused(scratch=[])
def a_list_that_each_call_clears(self, x):
    self.scratch.clear()
    self.scratch += [x, x * 2]
    return torch.stack(self.scratch)


@unused(everything=torch.zeros(0))
def a_tensor_that_collects_the_inputs(self, x):
    self.everything = torch.cat([self.everything, x])
    return x * 2


# What a program cannot hold


@refused("history", history=[])
def a_history_of_floats(self, x):
    self.history.append(x.mean().item())
    return x - sum(self.history) / len(self.history)


@refused("history", history=[])
def a_threshold_on_a_length(self, x):
    self.history = self.history + [1]
    return x * 2 if len(self.history) > 100 else x


@refused("history", history=[])
def a_threshold_on_a_loop_over_a_history(self, x):
    self.history.append(None)
    return x * 2 if sum(1 for _ in self.history) > 100 else x


@refused("history", history=[])
def a_stack_of_all_inputs(self, x):
    self.history.append(x)
    return torch.stack(self.history).mean(0)


@refused("history", history=[])
def a_history_that_is_returned(self, x):
    self.history.append(x)
    return x * 2, self.history[-50:]


@refused("history", history=[1.0])
def a_history_with_gaps(self, x):
    result = x if self.history[-1] is None else -x
    self.history.append(1.0 if x[0] > 0 else None)
    return result


@refused("past", past=torch.zeros(0))
def a_cache_that_grows(self, x):
    self.past = torch.cat([self.past, x])
    return x * self.past.sum()


@refused("past", past=torch.zeros(0))
def a_threshold_on_the_size_of_a_cache(self, x):
    self.past = torch.cat([self.past, x])
    return x * 2 if len(self.past) > 400 else x


@refused("step", log={}, step=0)
def a_threshold_on_a_log_by_step(self, x):
    self.step += 1
    self.log[self.step] = 1
    return x * 2 if len(self.log) > 100 else x


@carried(depth=0)
def a_loop_that_gets_longer(self, x):
    self.depth += 1
    for _ in range(self.depth):
        x = x.sin()
    return x


@refused("choice", choice=0, layers=layers)
def an_index_from_an_earlier_input(self, x):
    layer = self.layers[self.choice]
    self.choice = x[:3].argmax().item()
    return layer(x)


@refused("steps", steps=lambda: itertools.count())
def an_iterator(self, x):
    return x * next(self.steps)


@refused("steps", steps=None)
def a_generator_made_on_the_first_call(self, x):
    self.steps = self.steps or (n for n in range(1000))
    return x * next(self.steps)


@refused("mean", mean=np.zeros(4))
def a_numpy_array_that_changes(self, x):
    self.mean += 1
    return x + torch.tensor(self.mean)


@refused("mean", mean=np.zeros(4))
def a_numpy_array_that_is_rebound(self, x):
    self.mean = self.mean + 1
    return x + torch.tensor(self.mean)


@refused("half", whole=torch.zeros(4), half=None)
def a_view_of_a_tensor_that_changes(self, x):
    self.half = self.whole[:2] if self.half is None else self.half
    self.whole.add_(x)
    return self.half * 1


@refused("cache", cache={})
def a_cache_by_identity(self, x):
    if id(x) not in self.cache:
        self.cache[id(x)] = x * 2
    return self.cache[id(x)]


@refused("calls")
def a_context_variable(self, x):
    VARIABLE.set(VARIABLE.get() + 1)
    return x * VARIABLE.get()


@unused(rng=np.random.default_rng(0))
def draws_that_matter_only_in_training(self, x):
    chance, noise, pick = np.random.uniform(0, 1), self.rng.normal(size=4), random.randint(0, 3)
    self.last = 1 - random.uniform(0, 0.5)
    return x * chance + torch.from_numpy(noise)[pick] if not self.training else x * 2


@refused("NumPy's random")
def a_branch_on_a_draw(self, x):
    return x if np.random.uniform(0, 1) < 0.5 else -x


@refused("last", last=0.0)
def a_draw_that_the_next_call_uses(self, x):
    y, self.last = x * self.last, random.random()
    return y


@refused("NumPy's random")
def noise_from_numpy(self, x):
    return x + torch.from_numpy(np.random.randn(4))


@refused("NumPy's random", rng=np.random.default_rng(0))
def noise_from_a_generator_of_numpys(self, x):
    return x[self.rng.permutation(4)]


@refused("Python's random")
def noise_from_python(self, x):
    return x * random.choice([1, 2]) + random.gauss(0, 1)
