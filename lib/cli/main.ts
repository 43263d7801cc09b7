#!/usr/bin/env node
// Commands load their code only when they run, so that --help is quick.

import { createRequire } from "node:module";
import { Argument, Command, Option } from "commander";
import { messageOf } from "../errors.js";
import { count, duration, flag, MODEL_HELP, modelFlags, repeatable, samplingFlags } from "./flags.js";

const { version } = createRequire(import.meta.url)("../../package.json");
const program = new Command("llamaloop")
  .description(
    "Local GGUF models for agents: tool calls that always parse, over the APIs that clients already speak.",
  )
  .version(version)
  .showHelpAfterError("Add --help to see how it is used.")
  .exitOverride(({ exitCode }) => process.exit(exitCode === 0 ? 0 : 2))
  .hook("preAction", async (_, command) => {
    if (command.opts().gpu === "off") (await import("../engine/addon.js")).forgoGpus();
  });

const serve = program
  .command("serve")
  .description("serve the OpenAI, Anthropic and Ollama APIs")
  .addOption(repeatable("-m, --model <model>", `${MODEL_HELP}; repeat it to serve several`))
  .addOption(flag("--all", "also serve every model that has been pulled"))
  .addOption(count("-p, --port <port>", "the port; 0 takes a free one", 0, 65535).default(8080))
  .addOption(flag("--host <address>", "the address to listen on").default("127.0.0.1"))
  .addOption(repeatable("--api-key <key>", "a key that requests must carry; repeat it for several"))
  .addOption(flag("--allow-no-key", "listen beyond loopback without an API key"))
  .addOption(repeatable("--allow-origin <origin>", "a web origin that may call the server"))
  .addOption(repeatable("--allow-host <name>", "a name under which the server is reached"));
modelFlags(serve)
  .addOption(
    duration(
      "--keep-alive <duration>",
      "how long an idle model other than the first stays loaded (default: 5m)",
    ),
  )
  .addOption(count("--memory <MiB>", "what loaded models may use together (default: all)"))
  .addOption(count("--max-queue <requests>", "running and waiting requests for each key (default: 256)"))
  .addOption(count("--max-body <MiB>", "the largest body or frame (default: 16)", 1, 256))
  .addOption(count("--max-connections <count>", "open connections (default: 1024)"))
  .addOption(duration("--drain <duration>", "how long requests may go on after SIGTERM (default: 25s)"))
  .addOption(flag("--replica <name>", "this server's name in response ids, for a load balancer"))
  .addOption(
    flag("--log-level <level>", "of the JSON log on stderr")
      .choices(["debug", "info", "error", "silent"])
      .default("info"),
  )
  .action(async (flags) => (await import("./serve.js")).serve(flags));

const collect = (value: string, earlier: string[] = []): string[] => [...earlier, value];

const withModel = (name: string, description: string): Command =>
  modelFlags(
    program.command(name).description(description).addOption(flag("-m, --model <model>", MODEL_HELP)),
  );

samplingFlags(withModel("chat", "talk to a model; conversations are saved"))
  .option("--image <file>", "an image for the first message; repeat it for several", collect)
  .option("-r, --resume [name]", "continue a conversation, by default the last")
  .option("--list", "list saved conversations")
  .option("--no-save", "do not save this conversation")
  .action(async (flags) => (await import("./chat.js")).chat(flags));

samplingFlags(withModel("run", "answer one prompt; standard input is appended to it"))
  .argument("[prompt...]")
  .option("--image <file>", "an image to go with the prompt; repeat it for several", collect)
  .option("--schema <file>", "a JSON Schema that the answer must satisfy")
  .option("--json", "answer with a JSON object")
  .action(async (words, flags) => (await import("./run.js")).run(words.join(" "), flags));

samplingFlags(withModel("eval", "score a model or a server on whole agent loops"))
  .argument("[tasks...]", "files or folders of tasks, yours or BFCL's (default: the built-in set)")
  .option("--url <url>", "an OpenAI-compatible server to score; --model is then its name for the model")
  .option("--api-key <key>", "the key for --url")
  .addOption(repeatable("--kind <kind>", "only tasks of this kind; repeat it for several"))
  .addOption(count("--limit <count>", "only the first tasks of each kind"))
  .addOption(count("--parallel <count>", "how many tasks run at once", 1, 256).default(1))
  .addOption(
    flag("--reasoning <effort>", "how much the model reasons (default: its own choice)").choices([
      "none",
      "low",
      "medium",
      "high",
    ]),
  )
  .option("--json", "print the scores and every conversation as JSON")
  .action(async (paths, flags) => (await import("./eval.js")).evaluate(paths, flags));

withModel("launch", "run a coding agent on a local model")
  .addArgument(new Argument("<agent>").choices(["claude", "codex", "opencode"]))
  .argument("[args...]", "the agent's own arguments, after --")
  .addOption(count("-p, --port <port>", "where to look for a running server", 1, 65535).default(8080))
  .option("--url <url>", "a running server to use")
  .option("--api-key <key>", "the server's key")
  .option("--print", "show the settings, and run nothing")
  .action(async (agent, args, flags) => (await import("./launch.js")).launch(agent, args, flags));

const models = (): Promise<typeof import("./models.js")> => import("./models.js");
program
  .command("pull")
  .description("download a model, or its newer version")
  .argument("<model>", "a profile or owner/repo[:quant]")
  .action(async (model) => (await models()).pullModel(model));
program
  .command("ls")
  .description("list downloaded models and profiles")
  .action(async () => (await models()).listModels());
program
  .command("rm")
  .description("delete the files that llamaloop downloaded or made for a model")
  .argument("<model...>")
  .action(async (names) => (await models()).removeModels(names));

withModel("render", "print the exact prompt and grammar of a request")
  .argument("<request>", "a JSON file, or - for standard input")
  .addOption(
    new Option("--api <api>", "whose request it is (default: told from its fields)").choices([
      "chat",
      "completions",
      "responses",
      "anthropic",
      "ollama",
      "ollama-generate",
    ]),
  )
  .option("--json", "print the prompt, the token ids and the grammar as JSON")
  .action(async (file, flags) => (await import("./inspect.js")).render(file, flags));
withModel("doctor", "report the back end, the memory and, with --model, its tool support").action(
  async (flags) => (await import("./inspect.js")).doctor(flags),
);

// A reader such as `head` may leave early.
process.stdout.on("error", (error: NodeJS.ErrnoException) => process.exit(error.code === "EPIPE" ? 0 : 1));
program.parseAsync().catch((error) => {
  console.error(`llamaloop: ${messageOf(error).replace(/\s*\n\s*/g, " ")}`);
  process.exit(1);
});
