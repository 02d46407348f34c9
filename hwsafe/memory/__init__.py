"""Memory that can be given back to the driver and later restored at the same addresses."""

from hwsafe.memory.marking import preserve, scrub_on_wake
from hwsafe.memory.region import Region, region_of, regions, safe_map
from hwsafe.memory.reports import RegionStats, Report
from hwsafe.memory.routing import suspend_capture
from hwsafe.memory.transitions import sleep, wake

__all__ = [
    "Region",
    "RegionStats",
    "Report",
    "preserve",
    "region_of",
    "regions",
    "safe_map",
    "scrub_on_wake",
    "sleep",
    "suspend_capture",
    "wake",
]
