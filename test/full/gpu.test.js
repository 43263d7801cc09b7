// Each back end's tests run where its toolkit is installed; docs/development.md says which to get.

import { execFileSync } from "node:child_process";
import { existsSync, readdirSync } from "node:fs";
import { join, resolve } from "node:path";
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
  const server = await spawnServer(["--model", model, "--ctx", "1024", ...flags], { env });
  onTestFinished(() => server.stop());
  return server;
}

describe.runIf(NEEDS.vulkan.isPresent())("Vulkan", { timeout: HOURS / 4 }, () => {
  // Without this, ggml passes over Mesa's software driver.
  const env = envOf("vulkan", { GGML_VK_VISIBLE_DEVICES: "0" });
  beforeAll(() => build("vulkan"), HOURS);

  test("every layer runs on it, and constrained replies arrive on all three transports", async () => {
    const logging = { ...env, LLAMALOOP_NATIVE_LOG: "1", GGML_VK_PERF_LOGGER: "1" };
    const server = await serve(MODELS.small, logging, "--gpu", "on");
    const request = { messages: [user("Weather in Oslo?")], tools: [WEATHER_TOOL], tool_choice: "required" };
    const once = { parallel_tool_calls: false, temperature: 0 };
    const [sse, ndjson, socket] = await Promise.all([
      server
        .post("/v1/chat/completions", { ...request, ...once, stream: true })
        .then((reply) => reply.text()),
      server
        .post("/api/chat", { messages: request.messages, format: WEATHER.parameters, options: once })
        .then((reply) => reply.text()),
      openSocket(server.url).then((peer) =>
        peer.ask({
          ...once,
          input: request.messages,
          tools: [{ type: "function", ...WEATHER }],
          tool_choice: "required",
        }),
      ),
    ]);
    const deltas = sseFrames(sse).flatMap(({ choices }) => choices?.[0]?.delta.tool_calls ?? []);
    expect([
      JSON.parse(deltas.map((call) => call.function.arguments).join("")),
      JSON.parse(
        ndjsonLines(ndjson)
          .map(({ message }) => message.content)
          .join(""),
      ),
      JSON.parse(socket.at(-1).response.output[0].arguments),
    ]).toEqual(Array(3).fill({ city: "Oslo" }));

    expect(server.stdout).toMatch(/Serving .* on Vulkan0/);
    expect(server.stderr).toMatch(/offloaded 31\/31 layers/);
    // The driver's own record of what it computed: one attention for each of the 30 layers.
    expect(server.stderr).toMatch(/^FLASH_ATTN_EXT.*: 30 x /m);
    expect(server.stderr).toMatch(/^MUL_MAT.* q8_0 /m);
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
      const gpu = await serve(MODELS[name], env, "--gpu", "on");
      await expectSame(gpu, "One", false);
      await expectSame(gpu, "Two", true);
      await gpu.stop();
      await expectSame(await serve(MODELS[name], env, "--gpu", "on"), "Three", true);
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
    const folder = "build/cuda/Release";
    const backend = join(
      folder,
      readdirSync(folder).find((name) => name.includes("ggml-cuda")),
    );
    expect(existsSync(backend)).toBe(true);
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
