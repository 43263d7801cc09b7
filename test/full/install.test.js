import { copyFileSync, readdirSync, readFileSync } from "node:fs";
import { join, resolve } from "node:path";
import { expect, onTestFinished, test } from "vitest";
import { resolveModel } from "../../lib/models/resolve.js";
import { MODELS } from "../support/files.js";
import { install, installPackages } from "../support/install.js";
import { user, WEATHER_TOOL } from "../support/requests.js";
import { spawnServer } from "../support/server.js";

async function expectWorkingInstall({ cwd, run, command }) {
  const megabytes = Number.parseInt(run("du", "-sm", "node_modules"), 10);

  const server = await spawnServer(["--model", MODELS.small], { cwd }, command);
  onTestFinished(() => server.stop());
  const { choices } = await server.json("/v1/chat/completions", {
    messages: [user("Weather in Oslo?")],
    tools: [WEATHER_TOOL],
    tool_choice: "required",
  });
  expect(choices[0].message.tool_calls[0].function.name).toBe("get_weather");
  expect((await fetch(`${server.url}/playground`)).status).toBe(200);

  for (const name of ["agent.js", "agent.ts"]) copyFileSync("examples/agent.js", join(cwd, name));
  const { path } = await resolveModel("smollm2-1.7b");
  expect(run(process.execPath, "agent.js", path)).toMatch(/^get_weather \{ city/);
  run(
    resolve("node_modules/.bin/tsc"),
    "--noEmit",
    "--strict",
    "--module",
    "nodenext",
    "--typeRoots",
    resolve("node_modules/@types"),
    "--types",
    "node",
    "agent.ts",
  );
  return { cwd, megabytes, libraries: readFileSync(`/proc/${server.child.pid}/maps`, "utf8") };
}

test("from the tarballs, with no scripts and no OpenMP of the system's", { timeout: 600_000 }, async () => {
  const platform = `llamaloop-${process.platform}-${process.arch}`;
  const { cwd, megabytes, libraries } = await expectWorkingInstall(installPackages("build"));
  const folder = join(cwd, "node_modules", platform);
  console.log(
    `${megabytes} MB installed.`,
    JSON.parse(readFileSync(join(folder, "package.json"))).description,
  );
  expect(megabytes).toBeLessThan(80);
  expect(new Set(libraries.match(/\S+(?=\/lib(gomp|ggml|llama))/g))).toEqual(new Set([folder]));
  expect(readdirSync(folder)).toContain("THIRD-PARTY-LICENSES");
});

test("from a git URL, building from source", { timeout: 1_800_000 }, () =>
  expectWorkingInstall(install(`git+file://${resolve(".")}`)),
);
