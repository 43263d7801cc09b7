// `/api/generate` hands its client a list of numbers, which continues the conversation when it is sent back.
// Ollama's are token ids. Ours are the messages, three bytes to a number, so that the template lays them out.

import { z } from "zod";
import type { Message } from "../../chat/types.js";

/** Above any vocabulary, and then the format's version. */
const OPENING = [2 ** 24, 1];
const Messages = z.array(z.object({ role: z.enum(["system", "user", "assistant"]), content: z.string() }));

export function contextOf(messages: Message[]): number[] {
  const bytes = Buffer.from(`${JSON.stringify(messages)}  `);
  return [
    ...OPENING,
    ...Array.from({ length: Math.floor(bytes.length / 3) }, (_, i) => bytes.readUIntBE(3 * i, 3)),
  ];
}

export const ContextField = z
  .custom<number[]>(
    (value) => Array.isArray(value) && value.every(Number.isInteger),
    "expected a list of numbers",
  )
  .transform((numbers, context): Message[] => {
    if (numbers.length === 0) return [];
    try {
      if (OPENING.some((number, i) => numbers[i] !== number)) throw new Error("foreign");
      const bytes = Buffer.alloc(3 * (numbers.length - OPENING.length));
      for (const [i, number] of numbers.slice(OPENING.length).entries()) bytes.writeUIntBE(number, 3 * i, 3);
      return Messages.parse(JSON.parse(bytes.toString()));
    } catch {
      context.addIssue({
        code: "custom",
        message: "it is not a whole context from this server; start without it",
      });
      return z.NEVER;
    }
  });
