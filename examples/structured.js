import { load } from "llamaloop";
import { z } from "zod";

const model = await load(process.argv[2]);
const { object } = await model.chat({
  prompt: "Ada Lovelace was born in 1815.",
  output: z.object({ name: z.string().max(40), born: z.int().min(1000).max(2100) }),
}).result;
console.log(JSON.stringify(object));
await model.close();
