import {live} from "./api.js";

live(async () => {});
