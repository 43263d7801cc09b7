import { randomBytes } from "node:crypto";
import { readdir, readFile, stat, writeFile } from "node:fs/promises";
import { z } from "zod";
import { LlamaloopError, messageOf } from "../errors.js";
import { inHome, writeWhole } from "../home.js";
import { decodeText } from "../text.js";

const Part = z.union([
  z.object({ type: z.literal("text"), text: z.string() }),
  z.object({ type: z.literal("image"), image: z.string() }),
]);
/** In version 1, content is always a string. */
const Saved = z.object({
  version: z.literal([1, 2], "it was saved by a newer llamaloop"),
  model: z.string(),
  messages: z.array(
    z.object({
      role: z.enum(["system", "user", "assistant"]),
      content: z.union([z.string(), z.array(Part)]),
    }),
  ),
});

export type Conversation = Omit<z.infer<typeof Saved>, "version">;

const pathOf = (name: string): string => inHome("conversations", `${encodeURIComponent(name)}.json`);

export function textOf(content: Conversation["messages"][number]["content"] = ""): string {
  return typeof content === "string"
    ? content
    : content.map((part) => ("text" in part ? part.text : "")).join("");
}

export function newConversationName(): string {
  return `${new Date().toISOString().slice(0, 10)}-${randomBytes(3).toString("hex")}`;
}

/** The last one that was used comes first. */
export async function conversationNames(): Promise<string[]> {
  const files = (await readdir(inHome("conversations")).catch(() => [])).filter((file) =>
    file.endsWith(".json"),
  );
  const dated = await Promise.all(
    files.map(async (file) => ({ file, time: (await stat(inHome("conversations", file))).mtimeMs })),
  );
  return dated
    .sort((a, b) => b.time - a.time)
    .map(({ file }) => decodeURIComponent(file.slice(0, -".json".length)));
}

export async function readConversation(name: string): Promise<Conversation> {
  try {
    return Saved.parse(JSON.parse(decodeText(await readFile(pathOf(name)))));
  } catch (cause) {
    const isMissing = (cause as NodeJS.ErrnoException).code === "ENOENT";
    const reason = isMissing
      ? "there is none of that name"
      : cause instanceof z.ZodError
        ? cause.issues[0]?.message
        : messageOf(cause);
    throw new LlamaloopError("not_found", `cannot open the conversation ${name}: ${reason}`, { cause });
  }
}

export function saveConversation(name: string, { model, messages }: Conversation): Promise<void> {
  const version = messages.every(({ content }) => typeof content === "string") ? 1 : 2;
  const text = JSON.stringify({ version, model, messages }, null, 2);
  return writeWhole(pathOf(name), (temporary) => writeFile(temporary, text, { mode: 0o600, flush: true }));
}
