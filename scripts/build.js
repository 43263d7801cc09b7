// Brings a checkout up to date: system packages, node_modules, the addon and dist/.
// Usage: npm run build -- [--gpu none|cuda|metal|vulkan] [--out FOLDER]

import { createHash } from "node:crypto";
import { existsSync, readdirSync, readFileSync, rmSync, statSync, writeFileSync } from "node:fs";
import { availableParallelism, homedir } from "node:os";
import { join, resolve } from "node:path";
import { fileURLToPath } from "node:url";
import { parseArgs } from "node:util";
import { ensure, fail, NEEDS, run } from "./system.js";

const { values } = parseArgs({
  options: { gpu: { type: "string" }, out: { type: "string", default: "build" } },
});
process.chdir(fileURLToPath(new URL("..", import.meta.url)));
const read = (path) => (existsSync(path) ? readFileSync(path, "utf8") : "");
// Progress goes to stderr, so that a command's own output stays clean.
const node = (script, ...args) =>
  run(process.execPath, [join("node_modules", script), ...args], { stdio: ["ignore", 2, 2] });

/** Runs `work` unless it has already succeeded with these inputs. */
function whenChanged(stamp, inputs, work) {
  const key = createHash("sha256").update(JSON.stringify(inputs)).digest("hex");
  if (read(stamp) === key) return;
  work();
  writeFileSync(stamp, key);
}

function stateOf(...paths) {
  const files = paths.flatMap((path) =>
    statSync(path).isDirectory()
      ? readdirSync(path, { recursive: true }).map((name) => join(path, name))
      : [path],
  );
  return files.sort().map((file) => [file, statSync(file).mtimeMs]);
}

// Later builds keep the back end that was chosen last.
const gpu =
  values.gpu ?? /^LLAMALOOP_GPU:\w+=(\w+)/m.exec(read(join(values.out, "CMakeCache.txt")))?.[1] ?? "none";
if (!["none", "cuda", "metal", "vulkan"].includes(gpu))
  fail(`--gpu must be cuda, metal, vulkan or none, not ${gpu}`);
if (gpu === "metal" && process.platform !== "darwin") fail("--gpu metal needs macOS");
const cache = resolve(process.env.LLAMALOOP_HOME || join(homedir(), ".llamaloop"), "build");
const sources = stateOf("CMakeLists.txt", "cmake", "native");

const nativeStamp = join(values.out, "Release", ".built");
if (!existsSync(nativeStamp) || values.gpu)
  ensure([NEEDS.compiler, NEEDS.cmake, NEEDS.rust, NEEDS.libclang, NEEDS[gpu]].filter(Boolean));

whenChanged("node_modules/.installed", read("package-lock.json"), () => {
  // As `prepare`, this runs inside an install that has just done the work.
  if (process.env.npm_lifecycle_event === "prepare" && existsSync("node_modules/cmake-js")) return;
  run("npm", ["ci", "--ignore-scripts", "--include=dev"], { stdio: ["ignore", 2, 2] });
});

whenChanged(nativeStamp, [gpu, cache, sources], () => {
  const options = [
    "--out",
    values.out,
    "--log-level",
    "warn",
    `--CDLLAMALOOP_GPU=${gpu}`,
    `--CDLLAMALOOP_BUILD_CACHE=${cache}`,
  ];
  node("cmake-js/bin/cmake-js", "configure", ...options);
  node("cmake-js/bin/cmake-js", "build", ...options, "--parallel", String(availableParallelism()));
});

whenChanged("dist/.built", [stateOf("lib", "tsconfig.json"), read("package-lock.json")], () => {
  rmSync("dist", { recursive: true, force: true });
  node("typescript/bin/tsc");
});
