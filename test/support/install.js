import { execFileSync } from "node:child_process";
import { writeFileSync } from "node:fs";
import { join, resolve } from "node:path";
import { inject } from "vitest";
import { scratchFolder } from "./files.js";

const env = { ...process.env, LLAMALOOP_HOME: inject("sharedHome") };

/** A new project outside the checkout, after `npm install` with these arguments. */
export function install(...npmArguments) {
  const cwd = scratchFolder();
  const run = (command, ...args) => execFileSync(command, args, { cwd, env, encoding: "utf8" });
  writeFileSync(join(cwd, "package.json"), '{"type": "module", "private": true}');
  run("npm", "install", ...npmArguments);
  return { cwd, run, command: join(cwd, "node_modules/.bin/llamaloop") };
}

/** Installs the packages of these build folders, with no scripts. */
export function installPackages(...folders) {
  const pack = (from) =>
    execFileSync(process.execPath, ["scripts/package.js", "--from", from], { env, encoding: "utf8" });
  const tarballs = new Set(folders.flatMap((from) => pack(from).trim().split("\n")));
  return install("--ignore-scripts", ...Array.from(tarballs, (name) => resolve("release", name)));
}
