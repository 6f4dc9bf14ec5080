// The images that wait to be sent with the next message. Each is an <img> of a data URL, and its alt is the file's name.

import { byId, element } from "./dom.js";

export const attached = () => [...byId("attached").querySelectorAll("img")];

export function attach(image) {
  const remove = element("button", "", "Remove");
  const item = element("span", "attachment", image, remove);
  remove.type = "button";
  remove.ariaLabel = `Remove ${image.alt}`;
  remove.addEventListener("click", () => {
    item.remove();
    byId("problem").textContent = "";
    byId("message").focus();
  });
  byId("attached").append(item);
}

// One after another, so that they keep their order.
export async function attachFiles(files) {
  const problems = [];
  for (const file of files) {
    await read(file).then(attach, () => problems.push(`${file.name} is damaged, or is not an image.`));
  }
  byId("problem").textContent = problems.join(" ");
}

function read(file) {
  return new Promise((resolve, reject) => {
    const [reader, image] = [new FileReader(), new Image()];
    reader.onload = () => Object.assign(image, { src: reader.result, alt: file.name });
    image.onload = () => resolve(image);
    reader.onerror = image.onerror = reject;
    reader.readAsDataURL(file);
  });
}

// A worker's error numbers the images of the whole conversation. The user knows them by their names.
export function withFileName(message) {
  const images = byId("chat-turns").querySelectorAll("img");
  return message.replace(/^Image (\d+)/, (words, number) => images[number - 1]?.alt ?? words);
}
