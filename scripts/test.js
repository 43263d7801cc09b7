// Sets up, then runs the native tests and the JavaScript ones. Further arguments go to vitest, and
// skip the native tests. With --full, the slow tests in test/full run too.

import { availableParallelism } from "node:os";
import { ensure, NEEDS, program, run } from "./system.js";

const given = process.argv.slice(2);
const filters = given.filter((argument) => argument !== "--full");
const isFull = filters.length < given.length;

ensure([
  NEEDS.compiler,
  NEEDS.cmake,
  NEEDS.rust,
  NEEDS.libclang,
  NEEDS.gtest,
  ...(isFull ? ["haproxy", "prometheus", "chromium"].map(program) : []),
]);
run(process.execPath, ["scripts/build.js"]);
// GoogleTest may have come after the last configuration.
run("cmake", ["build"], { stdio: ["ignore", "ignore", "inherit"] });
run("cmake", [
  "--build",
  "build",
  "--config",
  "Release",
  "--target",
  "native-tests",
  "--parallel",
  String(availableParallelism()),
]);
if (filters.length === 0)
  run("ctest", ["--test-dir", "build", "--build-config", "Release", "--output-on-failure"]);
run(process.execPath, ["node_modules/vitest/vitest.mjs", "run", ...filters], {
  env: { ...process.env, ...(isFull && { LLAMALOOP_FULL_TESTS: "1" }) },
});
