"""Which network addresses a tool may reach."""

from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

_NAT64 = ip_network("64:ff9b::/96")
# Cloud metadata services that lie outside the link-local ranges.
_METADATA = frozenset(map(ip_address, ("100.100.100.200", "168.63.129.16", "192.0.0.192", "fd00:ec2::254")))


def address_problem(address: str, *, private_allowed: bool) -> str | None:
    """Why this IP address is out of bounds, or None if it may be reached."""
    ip = _unwrap(ip_address(address.partition("%")[0]))
    if ip.is_link_local or ip in _METADATA:
        return "a link-local or metadata address, which no tool may reach"
    if ip.is_multicast or ip.is_unspecified:
        return "not the address of one host"
    if not ip.is_global and not private_allowed:
        return "a private address, which only the operator may name"
    return None


def host_problem(host: str, *, private_allowed: bool) -> str | None:
    """The same for a host as written. A name can be judged only once it is resolved."""
    name = host.lower().rstrip(".")
    try:
        return address_problem(
            "127.0.0.1" if name == "localhost" or name.endswith(".localhost") else name, private_allowed=private_allowed
        )
    except ValueError:
        numeric = all(part.isdigit() or part.startswith("0x") for part in name.split("."))
        return "an IP address in an unusual spelling; write it as four decimal numbers" if numeric else None


def _unwrap(ip: IPv4Address | IPv6Address) -> IPv4Address | IPv6Address:
    if isinstance(ip, IPv4Address):
        return ip
    if ip in _NAT64 or 1 < int(ip) < 2**32:
        return IPv4Address(int(ip) & 0xFFFFFFFF)
    return ip.ipv4_mapped or ip.sixtofour or ip
