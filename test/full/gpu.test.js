// Each back end's tests run where its toolkit is installed; docs/development.md says which to get.

import { execFileSync } from "node:child_process";
import { resolve } from "node:path";
import { beforeAll, describe, expect, inject, onTestFinished, test } from "vitest";
import { NEEDS } from "../../scripts/system.js";
import { MODELS } from "../support/files.js";
import { installPackages } from "../support/install.js";
import { filler, user, VERDICT, WEATHER, WEATHER_TOOL } from "../support/requests.js";
import { cli, ndjsonLines, openSocket, spawnServer, sseFrames } from "../support/server.js";

const HOURS = 3_600_000;
const building = { env: { ...process.env, LLAMALOOP_HOME: inject("sharedHome") }, stdio: "ignore" };
const build = (gpu) =>
  void execFileSync(process.execPath, ["scripts/build.js", "--gpu", gpu, "--out", `build/${gpu}`], building);
const envOf = (gpu, rest) => ({
  ...process.env,
  LLAMALOOP_NATIVE_DIR: resolve(`build/${gpu}/Release`),
  ...rest,
});

async function serve(model, env, ...flags) {
  const server = await spawnServer(["--model", model, "--ctx", "4096", ...flags], { env });
  onTestFinished(() => server.stop());
  return server;
}

describe.runIf(NEEDS.vulkan.isPresent())("Vulkan", { timeout: HOURS / 4 }, () => {
  // Without this, ggml passes over Mesa's software driver.
  const env = envOf("vulkan", { GGML_VK_VISIBLE_DEVICES: "0" });
  beforeAll(() => build("vulkan"), HOURS);

  test("a real model answers with every layer on it", async () => {
    const logging = { ...env, LLAMALOOP_NATIVE_LOG: "1", GGML_VK_PERF_LOGGER: "1" };
    const server = await serve(MODELS.small, logging, "--gpu", "on");
    const prompt = "The capital of France is";
    const { choices } = await server.json("/v1/completions", { prompt, max_tokens: 2, temperature: 0 });
    expect(choices[0].text).toBe(" Paris.");
    expect(server.stdout).toMatch(/Serving .* on Vulkan0 .*31 layers/);
    // The back end's own record of what it computed: one attention for each of the 30 layers.
    expect(server.stderr).toMatch(/^FLASH_ATTN_EXT.*: 30 x /m);
    expect(server.stderr).toMatch(/^MUL_MAT_VEC q8_0 m=49152 /m);
  });

  // A software driver takes a second for each of a real model's tokens, so the rest use random ones.
  test("constrained replies arrive on all three transports at once", async () => {
    const server = await serve(MODELS.marked, env, "--gpu", "on");
    const messages = [user("Weather?")];
    const oneCall = { tool_choice: "required", parallel_tool_calls: false };
    const textOf = async (path, body) => (await server.post(path, body)).text();
    const [sse, ndjson, socket] = await Promise.all([
      textOf("/v1/chat/completions", { messages, tools: [WEATHER_TOOL], ...oneCall, stream: true }),
      textOf("/api/chat", { messages, format: WEATHER.parameters }),
      (await openSocket(server.url)).ask({
        input: messages,
        tools: [{ type: "function", ...WEATHER }],
        ...oneCall,
      }),
    ]);
    const deltas = sseFrames(sse).flatMap(({ choices }) => choices?.[0]?.delta.tool_calls ?? []);
    expect([
      deltas.map((call) => call.function.arguments).join(""),
      ndjsonLines(ndjson)
        .map(({ message }) => message.content)
        .join(""),
      socket.at(-1).response.output[0].arguments,
    ]).toEqual(Array(3).fill(expect.stringMatching(/^\{"city": "(Paris|Oslo)"\}$/)));
  });

  test.each(["marked", "slidingWindow", "recurrent", "hybrid"])(
    "a %s model gives the CPU's logprobs: fresh, continued, and after a restart",
    async (name) => {
      const ask = async (server, question) => {
        const messages = [{ role: "system", content: filler(12, name) }, user(question)];
        const body = { messages, max_tokens: 1, top_logprobs: 5, json_schema: VERDICT };
        const { choices, usage } = await server.json("/v1/chat/completions", body);
        const logprobs = choices[0].logprobs.content[0].top_logprobs.map(({ logprob }) => logprob);
        return { logprobs, isCached: usage.prompt_tokens_details.cached_tokens > 200 };
      };
      const cpu = await serve(MODELS[name], env, "--gpu", "off", "--levers", "stock");
      const expectSame = async (server, question, isCached) => {
        const logprobs = (await ask(cpu, question)).logprobs.map((value) => expect.closeTo(value, 1));
        expect(await ask(server, question)).toEqual({ logprobs, isCached });
      };
      // Random weights magnify the rounding of half-precision sums.
      const start = () => serve(MODELS[name], { ...env, GGML_VK_DISABLE_F16: "1" }, "--gpu", "on");
      const gpu = await start();
      await expectSame(gpu, "One", false);
      await expectSame(gpu, "Two", true);
      await gpu.stop();
      await expectSame(await start(), "Three", true);
    },
  );

  test("its package is preferred once installed, and --gpu off keeps our CPU kernels", async () => {
    const { command } = installPackages("build", "build/vulkan");
    const options = { env: { ...process.env, GGML_VK_VISIBLE_DEVICES: "0" } };
    for (const [mode, backend] of [
      ["auto", /on Vulkan0/],
      ["off", /avx\S* kernels/],
    ]) {
      const server = await spawnServer(["--model", MODELS.marked, "--gpu", mode], options, command);
      onTestFinished(() => server.stop());
      expect(server.stdout).toMatch(backend);
      expect((await server.json("/v1/completions", { prompt: "a", max_tokens: 2 })).status).toBe(200);
    }
  });
});

describe.runIf(NEEDS.cuda.isPresent())("CUDA", () => {
  beforeAll(() => build("cuda"), 6 * HOURS);

  test("it links, and without a device the same build says why and runs on the CPU", async () => {
    const env = envOf("cuda", { CUDA_VISIBLE_DEVICES: "" });
    const run = (...flags) =>
      cli(["run", "--model", MODELS.small, "--max-tokens", "4", ...flags, "Hi"], {
        env,
        stdio: ["ignore", "pipe", "pipe"],
      }).exited;
    expect(await run()).toMatchObject({ status: 0, stdout: expect.stringMatching(/\w/) });
    expect(await run("--gpu", "on")).toMatchObject({
      status: 1,
      stderr: expect.stringMatching(/no GPU is usable \(cuda: \w/),
    });
  });
});
