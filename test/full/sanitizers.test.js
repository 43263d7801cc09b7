import { execFileSync } from "node:child_process";
import { availableParallelism } from "node:os";
import { join } from "node:path";
import { expect, inject, test } from "vitest";
import { launch } from "../support/server.js";

// Only our own code is instrumented. The tests use one compute thread, as OpenMP gives false races.
test.each(["address,undefined", "thread"])(
  "the engine's tests pass with -fsanitize=%s",
  { timeout: 1_800_000 },
  async (kinds) => {
    const folder = `build/sanitize-${kinds.replace(",", "-")}`;
    const cache = join(inject("sharedHome"), "build");
    execFileSync("cmake", [
      "-S",
      ".",
      "-B",
      folder,
      `-DLLAMALOOP_SANITIZE=${kinds}`,
      `-DLLAMALOOP_BUILD_CACHE=${cache}`,
      "-DCMAKE_CXX_FLAGS_RELEASE=-O1",
    ]);
    execFileSync("cmake", [
      "--build",
      folder,
      "--target",
      "engine-test",
      "--parallel",
      String(availableParallelism()),
    ]);
    const { status, stdout, stderr } = await launch(`${folder}/native/test/engine-test`, []).exited;
    expect(status, stdout + stderr).toBe(0);
  },
);
