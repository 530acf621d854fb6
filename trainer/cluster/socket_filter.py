"""Compiles a list of networks into a program that sorts a port's new connections by their source.

Linux lets several sockets listen on one port, and a classic BPF program choose among them. This one
gives connections from the networks to the second socket, and all others to the first. It reads the
IP header, so it serves IPv4, IPv6 and dual-stack sockets. A plain filter (SO_ATTACH_FILTER) would
need no second socket, but recent kernels keep that for privileged users.
"""

import collections
import ctypes
import ipaddress
import socket
import struct
from collections.abc import Collection, Sequence
from typing import NamedTuple, TypeAlias

Network: TypeAlias = ipaddress.IPv4Network | ipaddress.IPv6Network

_SO_ATTACH_REUSEPORT_CBPF = 51
# Operation codes, from linux/filter.h. Each works on the program's one accumulator.
_LOAD_WORD, _LOAD_BYTE, _LOAD_STORED, _STORE = 0x20, 0x30, 0x60, 0x02
_AND, _SHIFT_RIGHT, _JUMP, _JUMP_IF_EQUAL, _RETURN = 0x54, 0x74, 0x05, 0x15, 0x06
# SKF_NET_OFF: offsets from here are into the IP header.
_IP_HEADER = 2**32 - 0x100000
_SOURCE_OFFSET = {4: 12, 6: 8}
_WORD_BITS, _ALL_BITS = 32, 2**32 - 1
_LONGEST_SKIP = 255


class _Instruction(NamedTuple):
    code: int
    operand: int = 0
    skip_if_true: int = 0
    skip_if_false: int = 0


# The program returns the index of a socket. One that fails returns 0.
_ACCEPT, _DROP = _Instruction(_RETURN, 1), _Instruction(_RETURN, 0)


def attach(listener: socket.socket, networks: Collection[Network]) -> None:
    """Replaces the program of a listener's port in one step. An OSError leaves the old one.

    The kernel takes at most 4,096 instructions, and only what fits in `net.core.optmem_max`.
    """
    program = [_Instruction(_LOAD_BYTE, _IP_HEADER), _Instruction(_SHIFT_RIGHT, 4)]
    for version in _SOURCE_OFFSET:
        program += _if_equal(version, _match_source(version, networks))
    program.append(_DROP)
    code = ctypes.create_string_buffer(
        b"".join(
            struct.pack("HBBI", each.code, each.skip_if_true, each.skip_if_false, each.operand)
            for each in program
        )
    )
    # A length that is too large for its field must stay too large.
    described = struct.pack("HP", min(len(program), 2**16 - 1), ctypes.addressof(code))
    listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_REUSEPORT_CBPF, described)


def _match_source(version: int, networks: Collection[Network]) -> list[_Instruction]:
    """Stores the words of the packet's source address, and gives the verdict on them."""
    own = [network for network in networks if network.version == version]
    program = []
    for word in range(1 if version == 4 else 4):
        offset = _IP_HEADER + _SOURCE_OFFSET[version] + 4 * word
        program += [_Instruction(_LOAD_WORD, offset), _Instruction(_STORE, word)]
    return program + _match(list(ipaddress.collapse_addresses(own)), 0)  # type: ignore[type-var]


def _match(networks: Sequence[Network], word: int) -> list[_Instruction]:
    """The verdict on an address whose earlier words are those of all these networks."""
    values_by_mask = collections.defaultdict(list)
    longer_by_value = collections.defaultdict(list)
    for network in networks:
        if network.prefixlen <= (word + 1) * _WORD_BITS:
            mask = _word_of(network.netmask.packed, word)
            values_by_mask[mask].append(_word_of(network.network_address.packed, word))
        else:
            longer_by_value[_word_of(network.network_address.packed, word)].append(network)
    program = []
    for mask, values in values_by_mask.items():
        program.append(_Instruction(_LOAD_STORED, word))
        if mask != _ALL_BITS:
            program.append(_Instruction(_AND, mask))
        for start in range(0, len(values), _LONGEST_SKIP):
            program += _accept_any_of(values[start : start + _LONGEST_SKIP])
    if longer_by_value:
        program.append(_Instruction(_LOAD_STORED, word))
    for value, longer in longer_by_value.items():
        program += _if_equal(value, _match(longer, word + 1))
    return [*program, _DROP]


def _accept_any_of(values: Sequence[int]) -> list[_Instruction]:
    *others, last = values
    tests = [
        _Instruction(_JUMP_IF_EQUAL, value, skip_if_true=len(others) - index)
        for index, value in enumerate(others)
    ]
    return tests + _if_equal(last, [_ACCEPT])


def _if_equal(value: int, body: list[_Instruction]) -> list[_Instruction]:
    if len(body) <= _LONGEST_SKIP:
        return [_Instruction(_JUMP_IF_EQUAL, value, skip_if_false=len(body)), *body]
    test = _Instruction(_JUMP_IF_EQUAL, value, skip_if_true=1)
    return [test, _Instruction(_JUMP, len(body)), *body]


def _word_of(address: bytes, word: int) -> int:
    return int.from_bytes(address[4 * word : 4 * word + 4])
