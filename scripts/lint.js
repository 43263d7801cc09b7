// Biome for TypeScript, JavaScript and JSON; clang-format for C++. With --write they fix what they can.

import { readdirSync } from "node:fs";
import { join } from "node:path";
import { run } from "./system.js";

const fixes = process.argv.includes("--write");
const sources = readdirSync("native", { recursive: true }).filter((name) => /\.(cpp|h)$/.test(name));
const tool = (script, ...args) => run(process.execPath, [join("node_modules", script), ...args]);

tool("@biomejs/biome/bin/biome", "check", "--error-on-warnings", ...(fixes ? ["--write"] : []));
tool(
  "@wasm-fmt/clang-format/clang-format-cli.cjs",
  ...(fixes ? ["-i"] : ["--dry-run", "--Werror"]),
  ...sources.map((name) => join("native", name)),
);
