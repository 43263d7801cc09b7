export const object = (properties, required = Object.keys(properties), rest = {}) => ({
  type: "object",
  properties,
  required,
  ...rest,
});
export const functionTool = (name, parameters, description) => ({
  type: "function",
  function: { name, description, parameters },
});
export const user = (content) => ({ role: "user", content });

export const WEATHER = {
  name: "get_weather",
  description: "Get the current weather in a city",
  parameters: object({ city: { type: "string", enum: ["Paris", "Oslo"] } }),
};
export const WEATHER_TOOL = { type: "function", function: WEATHER };
export const VERDICT = object({ sunny: { type: "boolean" } }, ["sunny"], { additionalProperties: false });

/** Letters only, in SmolLM2 and in the tiny models, so that nothing but a limit ends the reply. */
export const ENDLESS = {
  temperature: 100,
  logit_bias: Object.fromEntries(Array.from({ length: 10 }, (_, i) => [65 + i, 100])),
};

export const filler = (count, word = "crate") =>
  Array.from({ length: count }, (_, i) => `Bay ${i} holds a ${word}.`).join(" ");
