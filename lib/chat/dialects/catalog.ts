import { type Dialect, NUMERIC_ID, type ReasoningStyle } from "./dialect.js";
import { JSON_CODEC } from "./json-codec.js";
import { GEMMA_CODEC, PYTHON_CODEC } from "./literal-codec.js";
import { taggedCodec } from "./tagged-codec.js";

const NAMED_OBJECT = '{"name": "$NAME", "arguments": $ARGUMENTS}';
const NINE_CHARACTERS = "[a-zA-Z0-9]{9}";
const codec = JSON_CODEC;

const HERMES: Dialect = {
  name: "hermes",
  call: `<tool_call>\n${NAMED_OBJECT}\n</tool_call>`,
  separator: "\n",
  codec,
  // The second is SmolLM3, some of whose templates leave tools out.
  hint: /<tool_call>|Reasoning Mode: /,
};

/** For models whose template has no tools. Small models follow this form best. */
export const GENERIC: Dialect = { ...HERMES, name: "generic" };

const QWEN_CODER: Dialect = {
  name: "qwen-coder",
  call: "<tool_call>\n<function=$NAME>\n$ARGUMENTS</function>\n</tool_call>",
  separator: "\n",
  otherOpeners: ["<function="],
  codec: taggedCodec({ member: "<parameter=$KEY>\n$VALUE\n</parameter>\n", pythonWords: true }),
};

const deepSeek = (name: string, call: string, separator: string): Dialect => ({
  name,
  open: "<｜tool▁calls▁begin｜>",
  call: `<｜tool▁call▁begin｜>${call}<｜tool▁call▁end｜>`,
  separator,
  close: "<｜tool▁calls▁end｜>",
  codec,
});

const dsml = (name: string, section: string): Dialect => ({
  name,
  open: `<｜DSML｜${section}>\n`,
  call: '<｜DSML｜invoke name="$NAME">\n$ARGUMENTS</｜DSML｜invoke>\n',
  separator: "",
  close: `</｜DSML｜${section}>`,
  codec: taggedCodec({
    member: '<｜DSML｜parameter name="$KEY" string="false">$VALUE</｜DSML｜parameter>\n',
    stringMember: '<｜DSML｜parameter name="$KEY" string="true">$VALUE</｜DSML｜parameter>\n',
  }),
});

const glm = (name: string, gap: string): Dialect => ({
  name,
  call: `<tool_call>$NAME${gap}$ARGUMENTS</tool_call>`,
  separator: gap,
  codec: taggedCodec({ member: `<arg_key>$KEY</arg_key>${gap}<arg_value>$VALUE</arg_value>${gap}` }),
});

const array = (name: string, open: string, close: string, call = NAMED_OBJECT): Dialect => ({
  name,
  open: `${open}[`,
  call,
  separator: ", ",
  close: `]${close}`,
  codec,
});
const OBJECT_WITH_ID = '{"name": "$NAME", "arguments": $ARGUMENTS, "id": "$ID"}';

/** The first that reads a template's rendering back is chosen; failing that, the first whose hint matches. */
export const DIALECTS: Dialect[] = [
  // Its template asks for a token that the model never learnt, and that in a history stops it calling.
  {
    ...array("granite-3.1", "<tool_call>", ""),
    otherOpeners: ["<|tool_call|>", "<function_call>"],
    hint: /^(?!.*thinking)(?=.*<\|tool_call\|> followed by)/s,
  },
  {
    ...array("granite", "<|tool_call|>", ""),
    otherOpeners: ["<tool_call>"],
    hint: /<\|tool_call\|> followed by/,
  },
  { ...array("phi-mini", "<|tool_call|>", "<|/tool_call|>"), hint: /<\|\/tool_call\|>/ },
  HERMES,
  { ...HERMES, separator: "" },
  QWEN_CODER,
  { ...QWEN_CODER, separator: "" },
  {
    name: "llama",
    call: [
      '{"name": "$NAME", "parameters": $ARGUMENTS}',
      '<|python_tag|>{"name": "$NAME", "parameters": $ARGUMENTS}',
      '{"type": "function", "name": "$NAME", "parameters": $ARGUMENTS}',
    ],
    codec,
  },
  { ...array("mistral-nemo", "[TOOL_CALLS]", "", OBJECT_WITH_ID), id: NINE_CHARACTERS },
  { name: "mistral", call: "[TOOL_CALLS]$NAME[ARGS]$ARGUMENTS", separator: "", codec },
  {
    name: "mistral-small",
    call: "[TOOL_CALLS]$NAME[CALL_ID]$ID[ARGS]$ARGUMENTS",
    separator: "",
    codec,
    id: NINE_CHARACTERS,
  },
  { name: "gemma", call: "<|tool_call>call:$NAME$ARGUMENTS<tool_call|>", separator: "", codec: GEMMA_CODEC },
  {
    name: "harmony",
    call: [
      " to=functions.$NAME<|channel|>commentary json<|message|>$ARGUMENTS",
      "<|channel|>commentary to=functions.$NAME <|constrain|>json<|message|>$ARGUMENTS",
      "<|channel|>analysis to=functions.$NAME <|constrain|>json<|message|>$ARGUMENTS",
    ],
    answerOpen: "<|channel|>final<|message|>",
    codec,
  },
  glm("glm-4.5", "\n"),
  glm("glm-4.7", ""),
  deepSeek("deepseek-v3.1", "$NAME<｜tool▁sep｜>$ARGUMENTS", ""),
  {
    ...deepSeek("deepseek-r1", "function<｜tool▁sep｜>$NAME\n```json\n$ARGUMENTS\n```", "\n"),
    hint: /<｜tool▁sep｜>/,
  },
  dsml("deepseek-v3.2", "function_calls"),
  dsml("deepseek-v4", "tool_calls"),
  {
    ...array("lfm2", "<|tool_call_start|>", "<|tool_call_end|>", "$NAME$ARGUMENTS"),
    codec: PYTHON_CODEC,
    hint: /List of tools: (<\|tool_list_start\|>)?\[/,
  },
  {
    name: "kimi",
    open: "<|tool_calls_section_begin|>",
    call: "<|tool_call_begin|>functions.$NAME:$ID<|tool_call_argument_begin|>$ARGUMENTS<|tool_call_end|>",
    separator: "",
    close: "<|tool_calls_section_end|>",
    codec,
    id: NUMERIC_ID,
  },
  {
    name: "seed",
    call: "<seed:tool_call>\n<function=$NAME>\n$ARGUMENTS</function>\n</seed:tool_call>",
    separator: "\n",
    codec: taggedCodec({ member: "<parameter=$KEY>$VALUE</parameter>\n", pythonWords: true }),
  },
  { ...array("apriel", "<tool_calls>", "</tool_calls>", OBJECT_WITH_ID), id: NINE_CHARACTERS },
  array("apertus", "<|tools_prefix|>", "<|tools_suffix|>", '{"$NAME": $ARGUMENTS}'),
  { name: "functionary", call: "<function=$NAME>$ARGUMENTS</function>", separator: "", codec },
  {
    name: "minicpm5",
    call: '<function name="$NAME">$ARGUMENTS</function>',
    separator: "\n",
    codec: taggedCodec({ member: '<param name="$KEY">$VALUE</param>', pythonWords: true, hasCdata: true }),
  },
  { name: "gigachat", call: `<|function_call|>${NAMED_OBJECT}`, codec },
];

export const REASONING_STYLES: ReasoningStyle[] = [
  { open: "<|channel|>analysis<|message|>", close: "<|end|><|start|>assistant", hint: "<|channel|>analysis" },
  { open: "<|channel>thought", close: "<channel|>", gap: "\n" },
  { open: "[THINK]", close: "[/THINK]" },
  { open: "<seed:think>", close: "</seed:think>" },
  { open: "<|START_THINKING|>", close: "<|END_THINKING|>" },
  { open: "<|inner_prefix|>", close: "<|inner_suffix|>" },
  { open: "<think>", close: "</think>", gap: "\n", hint: "think>" },
];

/** Dialects hold functions, so another thread is told of one by its place in the list. */
export const dialectIndex = (dialect: Dialect): number => DIALECTS.indexOf(dialect);
export const dialectAt = (index: number): Dialect => DIALECTS[index] ?? GENERIC;
