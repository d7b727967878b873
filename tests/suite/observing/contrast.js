// The lowest contrast of any visible text against its background, as WCAG defines it.
(() => {
  const channels = (color) => color.match(/[\d.]+/g).map(Number);
  const linear = (value) => (value <= 10 ? value / 3294.6 : ((value / 255 + 0.055) / 1.055) ** 2.4);
  const luminance = ([red, green, blue]) => 0.2126 * linear(red) + 0.7152 * linear(green) + 0.0722 * linear(blue);
  const hasText = (node) => [...node.childNodes].some((child) => child.data?.trim());
  const contrast = (node) => {
    const styles = [];
    for (let outer = node; outer; outer = outer.parentElement) styles.push(getComputedStyle(outer));
    const behind = styles.map((style) => channels(style.backgroundColor)).find((color) => color[3] !== 0);
    const opacity = styles.reduce((product, style) => product * style.opacity, 1);
    const ink = channels(styles[0].color).map((value, index) => value * opacity + behind[index] * (1 - opacity));
    const [dark, light] = [luminance(ink), luminance(behind)].sort((a, b) => a - b);
    return (light + 0.05) / (dark + 0.05);
  };
  const visible = [...document.querySelectorAll("body *")].filter((node) => hasText(node) && node.checkVisibility());
  return Math.min(...visible.map(contrast));
})()
