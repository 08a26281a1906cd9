// Print one line of JSON per image, region or box.
import { parseArgs } from "node:util";

import { Classifier, readJson } from "./classifier.js";

const USAGE =
  "Usage: node classify.js DEPLOY IMAGE... [--regions FILE | --box X,Y,WIDTH,HEIGHT...]";

function parseBox(text) {
  const [x, y, width, height] = text.split(",").map(Number);
  return { x, y, width, height };
}

async function classifyImages() {
  const options = { regions: { type: "string" }, box: { type: "string", multiple: true } };
  const { values, positionals } = parseArgs({ options, allowPositionals: true });
  const [directory, ...paths] = positionals;
  if (!paths.length) throw new Error(USAGE);
  const classifier = await Classifier.load(directory);
  const regions = values.regions && (await readJson(values.regions));
  for (const path of paths) {
    let results;
    if (regions) results = await classifier.predictRegions(path, regions);
    else if (values.box) results = await classifier.predictBoxes(path, values.box.map(parseBox));
    else results = [await classifier.predict(path)];
    for (const result of results) console.log(JSON.stringify({ input: path, ...result }));
  }
}

try {
  await classifyImages();
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
}
