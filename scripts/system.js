// Finds what the native build needs, and installs it where this user may. It runs before
// `npm ci`, so it imports nothing from node_modules.

import { spawnSync } from "node:child_process";
import { existsSync, readdirSync, readFileSync } from "node:fs";

export function output(command, ...args) {
  const result = spawnSync(command, args, { encoding: "utf8", maxBuffer: 1 << 26 });
  return result.status === 0 ? result.stdout : undefined;
}

export function fail(message) {
  console.error(`llamaloop: ${message}`);
  process.exit(1);
}

/** Runs a command in view of the user, and ends this process if it fails. */
export function run(command, args, options = {}) {
  const shell = process.platform === "win32" && command === "npm";
  const { status, error } = spawnSync(command, args, { stdio: "inherit", shell, ...options });
  if (status !== 0) fail(`\`${[command, ...args].join(" ")}\` failed${error ? `: ${error.message}` : ""}`);
}

export function hasVersion(command, least) {
  const version = /\d+\.\d+/.exec(output(command, "--version") ?? "")?.[0];
  return version !== undefined && version.localeCompare(least, "en", { numeric: true }) >= 0;
}

function folderHas(folder, pattern) {
  try {
    return readdirSync(folder).some((name) => pattern.test(name));
  } catch {
    return false;
  }
}

/** The bindings generator needs libclang and, beside it, clang's own headers. */
function hasLibclang() {
  if (process.env.LIBCLANG_PATH || process.platform !== "linux") return true;
  const versions = readdirSync("/usr/lib").filter((name) => name.startsWith("llvm"));
  const folders = ["/usr/lib", "/usr/lib64", ...versions.map((name) => `/usr/lib/${name}/lib`)];
  return folders.some((folder) => folderHas(folder, /^libclang\.so$/));
}

export const has = (command) =>
  output(process.platform === "win32" ? "where" : "which", command) !== undefined;

/** llama.cpp uses VK_EXT_layer_settings, which the headers of Debian 12 and Ubuntu 22.04 lack. */
function hasVulkan() {
  const sdk = process.env.VULKAN_SDK;
  const headers = (sdk ? [sdk] : ["/usr/local", "/usr"]).map(
    (root) => `${root}/include/vulkan/vulkan_core.h`,
  );
  const header = headers.find(existsSync);
  return Boolean(
    header && readFileSync(header, "utf8").includes("VK_EXT_layer_settings") && (sdk || has("glslc")),
  );
}

export const NEEDS = {
  compiler: {
    name: "a C++ compiler and make",
    isPresent: () => process.platform === "win32" || (has(process.env.CXX ?? "c++") && has("make")),
    packages: { "apt-get": "build-essential", dnf: "gcc-c++ make" },
    advice: "on macOS, run `xcode-select --install`",
  },
  cmake: {
    name: "CMake 3.21 or later",
    isPresent: () => hasVersion("cmake", "3.21"),
    packages: { "apt-get": "cmake", dnf: "cmake", brew: "cmake" },
    advice: "see https://cmake.org/download",
  },
  rust: {
    name: "Rust 1.87 or later",
    isPresent: () => hasVersion("cargo", "1.87"),
    packages: { brew: "rust" },
    advice: "run `rustup update stable`, or get rustup from https://rustup.rs",
  },
  libclang: {
    name: "libclang",
    isPresent: hasLibclang,
    packages: { "apt-get": "libclang-dev", dnf: "clang-devel" },
  },
  gtest: {
    name: "GoogleTest",
    isPresent: () =>
      ["/usr", "/usr/local", "/opt/homebrew"].some((root) => folderHas(`${root}/include`, /^gtest$/)),
    packages: { "apt-get": "libgtest-dev", dnf: "gtest-devel", brew: "googletest" },
  },
  cuda: {
    name: "the CUDA toolkit",
    isPresent: () => has(process.env.CUDACXX ?? "nvcc"),
    packages: {},
    advice: "put its nvcc on PATH",
  },
  vulkan: {
    name: "the Vulkan SDK 1.3.272 or later",
    isPresent: hasVulkan,
    packages: {
      "apt-get": "libvulkan-dev glslc spirv-headers",
      dnf: "vulkan-devel glslc spirv-headers-devel",
    },
    advice: "install a newer one, and set VULKAN_SDK to its folder",
  },
};

/** A program that only tests use, from the package of the same name. */
export function program(name) {
  return { name, isPresent: () => has(name), packages: { "apt-get": name, dnf: name, brew: name } };
}

export function ensure(needs) {
  const missing = needs.filter((need) => !need.isPresent());
  if (missing.length === 0) return;
  const manager = ["apt-get", "dnf", "brew"].find(has);
  const isRoot = process.getuid?.() === 0;
  const sudo = isRoot || manager === "brew" ? [] : ["sudo"];
  const install = (packages) => [
    ...sudo,
    manager,
    "install",
    ...(manager === "brew" ? [] : ["-y"]),
    ...(manager === "apt-get" ? ["--no-install-recommends"] : []),
    ...packages.split(" "),
  ];
  const remedy = ({ packages, advice }) =>
    packages[manager]
      ? `run \`${install(packages[manager]).join(" ")}\``
      : (advice ?? "install it with your package manager");

  const mayInstall = sudo.length === 0 || output("sudo", "-n", "true") !== undefined;
  if (!mayInstall || missing.some(({ packages }) => !packages[manager])) {
    fail(missing.map((need) => `${need.name} is missing; ${remedy(need)}`).join("\n           "));
  }
  const [command, ...args] = install(missing.map(({ packages }) => packages[manager]).join(" "));
  console.error(
    `Installing ${missing.map(({ name }) => name).join(", ")} with \`${command} ${args.join(" ")}\``,
  );
  const quiet = {
    stdio: ["ignore", "ignore", "inherit"],
    env: { ...process.env, DEBIAN_FRONTEND: "noninteractive" },
  };
  if (manager === "apt-get") run(command, [...args.slice(0, sudo.length), "update"], quiet);
  run(command, args, quiet);
  const still = missing.find((need) => !need.isPresent());
  if (still) fail(`${still.name} is still missing; ${still.advice ?? "this system's package is too old"}`);
}
