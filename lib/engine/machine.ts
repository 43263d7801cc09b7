import { readdirSync, readFileSync } from "node:fs";
import { availableParallelism, totalmem } from "node:os";

function readSystemFile(path: string): string {
  try {
    return readFileSync(path, "utf8").trim();
  } catch {
    return "";
  }
}

/** A container's CPU quota in cores, under cgroups v2 or v1. */
function cpuQuota(): number {
  const group = /^0::(.*)$/m.exec(readSystemFile("/proc/self/cgroup"))?.[1] ?? "";
  const v1 = ["quota", "period"].map((name) => readSystemFile(`/sys/fs/cgroup/cpu/cpu.cfs_${name}_us`));
  const v2 = readSystemFile(`/sys/fs/cgroup${group}/cpu.max`) || readSystemFile("/sys/fs/cgroup/cpu.max");
  const [quota = 0, period = 0] = (v2 ? v2.split(" ") : v1).map(Number);
  return quota > 0 && period > 0 ? Math.max(1, Math.floor(quota / period)) : Infinity;
}

/** Two threads on one core share its vector units, and only slow each other. */
function physicalCores(): number {
  const root = "/sys/devices/system/cpu";
  if (!readSystemFile(`${root}/cpu0/topology/thread_siblings`)) {
    // Without a topology, assume that half are siblings or efficiency cores.
    return availableParallelism() > 4 ? Math.floor(availableParallelism() / 2) : availableParallelism();
  }
  const siblings = readdirSync(root).map((cpu) => readSystemFile(`${root}/${cpu}/topology/thread_siblings`));
  return new Set(siblings.filter(Boolean)).size;
}

export function defaultThreads(): number {
  return Math.min(availableParallelism(), physicalCores(), cpuQuota());
}

export function usableMemory(): number {
  return Math.min(totalmem(), process.constrainedMemory() || Infinity);
}
