"""The Labelling page's API."""

from fastapi import APIRouter

router = APIRouter(tags=["Labelling"])
