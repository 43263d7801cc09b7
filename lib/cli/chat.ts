import { existsSync } from "node:fs";
import { resolve } from "node:path";
import { createInterface } from "node:readline";
import { styleText } from "node:util";
import { LlamaloopError, messageOf } from "../errors.js";
import type { Model } from "../model.js";
import {
  type Conversation,
  conversationNames,
  newConversationName,
  readConversation,
  saveConversation,
  textOf,
} from "./conversations.js";
import { imageParts, loadForCommand, samplingOptions, type TalkFlags } from "./run.js";
import { notify } from "./terminal.js";

const HELP = `/clear          starts a new conversation
/system [TEXT]  sets the system message, or shows it
/image FILE     attaches an image to the next message
/exit           leaves, as Ctrl-D does; Ctrl-C stops a reply
To send a line that starts like a command, double its slash.`;
/** One word after a slash. A path such as /etc/hosts is text. */
const COMMAND = /^\/([\w?-]+)(?:\s+(.*))?$/s;

interface ChatFlags extends TalkFlags {
  resume?: string | true;
  list?: boolean;
  save: boolean;
}

/** A model's text must not drive the terminal. */
const printable = (text: string): string => text.replace(/[^\P{Cc}\n\t]/gu, "");

async function listConversations(): Promise<void> {
  for (const name of await conversationNames()) {
    const summary = await readConversation(name).then(({ model, messages }) => {
      const opening = textOf(messages.find(({ role }) => role === "user")?.content);
      return `${model}  ${printable(opening).replace(/\s+/g, " ").slice(0, 60)}`;
    }, messageOf);
    console.log(`${name}  ${summary}`);
  }
}

/** What was written, also if the reply was stopped. */
async function reply(
  model: Model,
  messages: Conversation["messages"],
  flags: ChatFlags,
  signal: AbortSignal,
): Promise<string> {
  let text = "";
  let isThinking = false;
  try {
    for await (const event of model.chat({ ...samplingOptions(flags), messages, signal })) {
      if (event.type === "reasoning" && process.stdout.isTTY) {
        isThinking = true;
        process.stdout.write(styleText("dim", printable(event.text)));
      } else if (event.type === "text") {
        process.stdout.write((isThinking && !text ? "\n\n" : "") + printable(event.text));
        text += event.text;
      }
    }
  } catch (error) {
    if (!signal.aborted) throw error;
  }
  process.stdout.write("\n");
  return text;
}

export async function chat(flags: ChatFlags): Promise<void> {
  if (flags.list) return listConversations();
  const resumed = flags.resume === true ? (await conversationNames())[0] : flags.resume;
  if (flags.resume && !resumed) throw new LlamaloopError("not_found", "no conversation has been saved yet");
  const saved = resumed ? await readConversation(resumed) : undefined;
  const named = flags.model ?? saved?.model;
  let images = await imageParts(flags.image);
  const model = await loadForCommand({ cacheConversations: flags.save, ...flags, model: named });
  // So that it resumes from any folder.
  const source = named && existsSync(named) ? resolve(named) : (named ?? model.info.name);

  const opening: Conversation["messages"] = flags.system ? [{ role: "system", content: flags.system }] : [];
  let name = resumed ?? newConversationName();
  let messages = saved
    ? [...opening, ...saved.messages.filter(({ role }) => role !== "system" || !flags.system)]
    : opening;
  notify(
    `${saved ? `Resuming ${name}, ${messages.length} messages, with` : "Chatting with"} ${model.info.name}. /help lists the commands.`,
  );

  const lines = createInterface({
    input: process.stdin,
    output: process.stdin.isTTY ? process.stdout : undefined,
    prompt: "> ",
  });
  let replying: AbortController | undefined;
  let isOpen = true;
  const interrupt = (): void => (replying ? replying.abort() : lines.close());
  lines.on("SIGINT", interrupt).on("close", () => {
    isOpen = false;
  });
  process.on("SIGINT", interrupt);
  lines.prompt();
  for await (const line of lines) {
    const [, command, argument] = COMMAND.exec(line.trim()) ?? [];
    const content = line.trim().replace(/^\/(?=\/[\w?-]+(\s|$))/, "");
    const system = messages.filter(({ role }) => role === "system");
    if (command === "exit" || command === "quit" || command === "bye") break;
    if (command === "help" || command === "?") notify(HELP);
    else if (command === "clear" || command === "reset") [name, messages] = [newConversationName(), system];
    else if (command === "system" && !argument)
      notify(printable(textOf(system[0]?.content) || "There is no system message."));
    else if (command === "system" && argument)
      messages = [{ role: "system", content: argument }, ...messages.filter(({ role }) => role !== "system")];
    else if (command === "image" && argument)
      await imageParts([argument]).then(
        (added) => images.push(...added),
        (error) => notify(`llamaloop: ${messageOf(error)}`),
      );
    else if (command) notify(`There is no command /${command}. These are the commands:\n${HELP}`);
    else if (content) {
      replying = new AbortController();
      try {
        const parts = [...images, { type: "text" as const, text: content }];
        const asked = [...messages, { role: "user" as const, content: images.length > 0 ? parts : content }];
        images = [];
        messages = [
          ...asked,
          { role: "assistant", content: await reply(model, asked, flags, replying.signal) },
        ];
        if (flags.save) await saveConversation(name, { model: source, messages });
      } catch (error) {
        notify(`llamaloop: ${messageOf(error)}`);
        if (!process.stdin.isTTY) process.exitCode = 1;
      }
      replying = undefined;
    }
    if (isOpen) lines.prompt();
  }
  lines.close();
  await model.close();
}
