"""Hooks that do just what CPython would have done, so that rewritten code can be compared with the original."""

import builtins
import operator


def _same(value):
    return value


class PlainHooks:
    callee = iterable = looped_over = iterator = mapping = manager = inspected = elements = staticmethod(_same)
    get_attribute, delete_attribute, truth = map(staticmethod, (getattr, delattr, bool))
    get_item, delete_item, identical = map(staticmethod, (operator.getitem, operator.delitem, operator.is_))
    new_dict = staticmethod(lambda *parts: dict(zip(parts[::2], parts[1::2])))
    new_set = staticmethod(lambda *items: set(items))

    def spread(self, function, values):
        return values

    def set_attribute(self, value, owner, name):
        setattr(owner, name, value)

    def super_attribute(self, function, cls, instance, name):
        return getattr(function(cls, instance), name)

    def set_item(self, value, owner, key):
        owner[key] = value

    def read_global(self, names, name):
        return names[name] if name in names else getattr(builtins, name)

    def write_global(self, value, names, name):
        names[name] = value

    def read_cell(self, cell):
        return cell.cell_contents

    def write_cell(self, value, cell):
        cell.cell_contents = value

    def binary(self, a, b, op):
        return op.function(a, b)

    def unary(self, x, op):
        return op.function(x)

    def contains(self, item, container):
        return item in container

    def formatted(self, value, spec, conversion):
        return format(conversion(value) if conversion else value, spec)

    def joined(self, *parts):
        return "".join(parts)

    def match_class(self, subject, cls, names, positional):
        return (*[subject] * positional, *(getattr(subject, name) for name in names)) if type(subject) is cls else None

    def import_name(self, level, names, scope, name):
        return __import__(name, scope, None, names or (), level)

    def import_from(self, module, name):
        return getattr(module, name)

    def left(self, loop):
        pass

    def turning(self, *held):
        return None

    def handling(self):
        pass

    def refuse(self, cause):
        pass
