// Writes the main package and this platform's package into release/.
// Usage: npm run package -- [--from BUILD_FOLDER]

import {
  cpSync,
  existsSync,
  mkdirSync,
  mkdtempSync,
  readdirSync,
  readFileSync,
  realpathSync,
  rmSync,
  writeFileSync,
} from "node:fs";
import { tmpdir } from "node:os";
import { dirname, join, resolve } from "node:path";
import { parseArgs } from "node:util";
import { fail, output, run } from "./system.js";

const PLATFORMS = ["linux-x64", "linux-arm64", "darwin-arm64", "darwin-x64", "win32-x64"];
const { from } = parseArgs({ options: { from: { type: "string", default: "build" } } }).values;
const { scripts, devDependencies, binary, files, ...manifest } = JSON.parse(
  readFileSync("package.json", "utf8"),
);
const gpu = /^LLAMALOOP_GPU:\w+=(cuda|vulkan)/m.exec(readFileSync(join(from, "CMakeCache.txt"), "utf8"))?.[1];
const isLinux = process.platform === "linux";

/** `fill` copies files into the package, and gives its package.json. */
function pack(fill) {
  const folder = mkdtempSync(join(tmpdir(), "llamaloop-package-"));
  cpSync("LICENSE", join(folder, "LICENSE"));
  writeFileSync(join(folder, "package.json"), JSON.stringify(fill(folder), null, 2));
  run("npm", ["pack", "--silent", "--pack-destination", resolve("release")], { cwd: folder });
  rmSync(folder, { recursive: true });
}

/** The licence files of every crate that is compiled in, llama.cpp's among them. */
function crateLicences() {
  const cargo = (...args) =>
    output("cargo", ...args, "--locked", "--manifest-path", "native/deps/Cargo.toml") ?? fail("cargo failed");
  const linked = cargo("tree", "--edges", "normal,no-proc-macro", "--prefix", "none");
  const { packages } = JSON.parse(cargo("metadata", "--format-version", "1"));
  return packages
    .filter(({ name, version, source }) => source && `\n${linked}`.includes(`\n${name} v${version}`))
    .flatMap(({ name, version, license, manifest_path }) => {
      const folders = [dirname(manifest_path), join(dirname(manifest_path), "llama.cpp")].filter(existsSync);
      const texts = folders.flatMap((folder) =>
        readdirSync(folder)
          .filter((file) => /^(LICEN[SC]E|COPYING)/.test(file))
          .map((file) => join(folder, file)),
      );
      const xxhash = join(dirname(manifest_path), "llama.cpp/vendor/hash/xxhash/xxhash.h");
      return [
        [`${name} ${version} (${license})`, texts],
        ...(existsSync(xxhash) ? [["xxHash (BSD-2-Clause)", [xxhash]]] : []),
      ];
    });
}

/** Slim images have no OpenMP library, so it travels beside the addon, whose run path finds it. */
function bundleOpenMp(folder) {
  const library = /libgomp\.so\.1 => (\S+)/.exec(
    output("ldd", join(from, "Release", "llamaloop.node")) ?? "",
  )?.[1];
  if (!library) return [];
  cpSync(realpathSync(library), join(folder, "libgomp.so.1"));
  const texts = ["/usr/share/doc/libgomp1/copyright", "/usr/share/common-licenses/GPL-3"];
  return [
    [
      "libgomp, from GCC (GPL-3.0 with the GCC Runtime Library Exception; source at https://gcc.gnu.org)",
      texts,
    ],
  ];
}

function oldestGlibc(binaries) {
  const versions = binaries.flatMap(
    (file) => (output("objdump", "-p", file) ?? "").match(/(?<=GLIBC_)[\d.]+/g) ?? [],
  );
  return versions.sort((a, b) => a.localeCompare(b, "en", { numeric: true })).at(-1);
}

mkdirSync("release", { recursive: true });

pack((folder) => {
  for (const path of [...files.filter((path) => !path.startsWith("build")), "README.md"])
    cpSync(path, join(folder, path), { recursive: true });
  return {
    ...manifest,
    optionalDependencies: Object.fromEntries(
      PLATFORMS.map((platform) => [`llamaloop-${platform}`, manifest.version]),
    ),
  };
});

pack((folder) => {
  const names = readdirSync(join(from, "Release")).filter((name) =>
    /\.(node|so(\.0)?|dylib|dll)$/.test(name),
  );
  for (const name of names) cpSync(join(from, "Release", name), join(folder, name));
  const binaries = names.map((name) => join(folder, name));
  if (isLinux) run("strip", ["--strip-unneeded", ...binaries]);
  const licences = [
    ...crateLicences(),
    ["node-addon-api (MIT)", ["node_modules/node-addon-api/LICENSE.md"]],
    ...(isLinux ? bundleOpenMp(folder) : []),
  ];
  // A header's licence is its first comment.
  const licenceIn = (file) => readFileSync(file, "utf8").split(file.endsWith(".h") ? "*/" : "\0")[0];
  const notices = licences.map(([title, texts]) => [`===== ${title}`, ...texts.map(licenceIn)].join("\n\n"));
  writeFileSync(join(folder, "THIRD-PARTY-LICENSES"), notices.join("\n\n"));

  const name = ["llamaloop", process.platform, process.arch, gpu].filter(Boolean).join("-");
  const glibc = isLinux && oldestGlibc([...binaries, join(folder, "libgomp.so.1")]);
  const description = `llamaloop's binaries for ${name.slice("llamaloop-".length)}.${glibc ? ` They need glibc ${glibc} or later.` : ""}`;
  writeFileSync(join(folder, "README.md"), `# ${name}\n\n${description}\n`);
  const { version, license } = manifest;
  return {
    name,
    version,
    description,
    license,
    os: [process.platform],
    cpu: [process.arch],
    ...(glibc && { libc: ["glibc"] }),
  };
});
